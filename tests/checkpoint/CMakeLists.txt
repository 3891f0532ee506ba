moerun_library(checkpoint_fixtures SOURCES fixtures.cpp LINKS moerun_checkpoint GTest::gtest)
target_include_directories(checkpoint_fixtures PUBLIC ${PROJECT_SOURCE_DIR}/tests)

moerun_test(checkpoint_test
  SOURCES files_test.cpp formats_test.cpp
  LINKS checkpoint_fixtures rapidcheck)

moerun_program(gguf_values SOURCES gguf_values.cpp LINKS moerun_checkpoint)
