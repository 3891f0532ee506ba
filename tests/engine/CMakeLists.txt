moerun_test(engine_test
  SOURCES accounting_test.cpp conversation_test.cpp engine_test.cpp generation_config_test.cpp
          reuse_test.cpp shared_engine_test.cpp tuning_test.cpp
  LINKS moerun_runner rapidcheck)

moerun_test(families_test SOURCES families_test.cpp LINKS moerun_engine)

add_library(fake_driver MODULE fake_driver.cpp)
set_target_properties(fake_driver PROPERTIES CXX_VISIBILITY_PRESET default)
add_dependencies(engine_test fake_driver)
set_source_files_properties(tuning_test.cpp PROPERTIES
  COMPILE_DEFINITIONS FAKE_DRIVER="$<TARGET_FILE:fake_driver>")
