# The settings that every library, program and test of the project shares.

function(moerun_configure target)
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR}/src)
  target_compile_options(${target} PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wshadow>)
endfunction()

# Parsing these headers is a fifth of a clean build, so they are precompiled once for all. A compiler
# cache does better without, and so do other compilers, which refuse them under any other flag.
function(moerun_share_headers target)
  if(CMAKE_CXX_COMPILER_LAUNCHER OR NOT CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    return()
  endif()
  if(NOT TARGET moerun_headers)
    file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/headers.cpp CONTENT "")
    add_library(moerun_headers OBJECT ${PROJECT_BINARY_DIR}/headers.cpp)
    target_link_libraries(moerun_headers PRIVATE nlohmann_json::nlohmann_json)
    target_precompile_headers(moerun_headers PRIVATE
      <algorithm> <chrono> <filesystem> <functional> <map> <numeric> <optional> <set> <span>
      <variant> <nlohmann/json.hpp>)
  endif()
  target_precompile_headers(${target} REUSE_FROM moerun_headers)
endfunction()

# Sources that use JSON spend half their time on the same templates, so they are compiled in groups.
# Two of such a target then cannot give one name to different things, even in unnamed namespaces.
function(moerun_join_sources target)
  if(NOT CMAKE_CXX_COMPILER_LAUNCHER)
    set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 9)
    # GCC would take the sources for headers.
    target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  endif()
endfunction()

# OWN_HEADERS is for a library whose sources are not all C++ with the usual flags.
function(moerun_library name)
  cmake_parse_arguments(ARG "OWN_HEADERS;JOINED" "" "SOURCES;LINKS" ${ARGN})
  add_library(${name} STATIC ${ARG_SOURCES})
  moerun_configure(${name})
  target_link_libraries(${name} PUBLIC ${ARG_LINKS})
  if(NOT ARG_OWN_HEADERS)
    moerun_share_headers(${name})
  endif()
  if(ARG_JOINED)
    moerun_join_sources(${name})
  endif()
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
