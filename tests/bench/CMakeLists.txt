moerun_test(bench_test SOURCES benchmark_test.cpp tuning_test.cpp LINKS moerun_bench)

add_library(fake_driver MODULE fake_driver.cpp)
set_target_properties(fake_driver PROPERTIES CXX_VISIBILITY_PRESET default)
add_dependencies(bench_test fake_driver)
set_source_files_properties(tuning_test.cpp PROPERTIES
  COMPILE_DEFINITIONS FAKE_DRIVER="$<TARGET_FILE:fake_driver>")
