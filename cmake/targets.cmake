# The settings that every library, program and test of the project shares.

function(moerun_configure target)
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wshadow>)
endfunction()

function(moerun_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINKS" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  moerun_configure(${name})
  target_link_libraries(${name} PUBLIC ${ARG_LINKS})
endfunction()

# With the C++ runtime linked in, a program built on Debian 12 runs on any later distribution.
function(moerun_program name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINKS" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  moerun_configure(${name})
  target_link_libraries(${name} PRIVATE ${ARG_LINKS})
  target_link_options(${name} PRIVATE -static-libstdc++ -static-libgcc)
endfunction()

# A GoogleTest program. CTest runs it from the root of the repository.
function(moerun_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LINKS" ${ARGN})
  moerun_program(${name} SOURCES ${ARG_SOURCES} LINKS ${ARG_LINKS} GTest::gmock GTest::gtest_main)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  # Optimizing GoogleTest's macros takes far longer than running them.
  list(FILTER ARG_SOURCES INCLUDE REGEX "_test\\.cpp$")
  set_source_files_properties(${ARG_SOURCES} PROPERTIES COMPILE_OPTIONS -O0)
  target_compile_options(${name} PRIVATE -O1)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1 WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
  # Property tests repeat under CTest. Run by hand, they draw a new seed and print it.
  set_tests_properties(${name} PROPERTIES ENVIRONMENT RC_PARAMS=seed=1)
endfunction()
