# What `make test-neon` builds for 64-bit Arm: the layers that need no compiled library, the
# conformance tests, and enough of `moerun trace` for the oracle.
cmake_minimum_required(VERSION 3.25)
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)
set(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++)
set(CMAKE_C_COMPILER aarch64-linux-gnu-gcc)
set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu neoverse-n1)
project(moerun_neon LANGUAGES C CXX)

# The project's own lists of sources look here.
cmake_path(SET PROJECT_SOURCE_DIR NORMALIZE ${CMAKE_CURRENT_SOURCE_DIR}/../..)
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
include(${PROJECT_SOURCE_DIR}/cmake/targets.cmake)

# These two are headers alone, and the cross compiler finds the host's.
add_library(fmt::fmt-header-only INTERFACE IMPORTED)
add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
find_package(Threads REQUIRED)
# Downloads are configured but not built.
set(MOERUN_CRYPTO_LIBRARY unused)
set(MOERUN_CURL_HEADERS unused)
add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)

foreach(layer base checkpoint model backend engine)
  add_subdirectory(${PROJECT_SOURCE_DIR}/src/${layer} src/${layer} EXCLUDE_FROM_ALL)
endforeach()
# Only the arithmetic is worth optimizing.
target_compile_options(moerun_reference PRIVATE -O2)
target_compile_options(moerun_checkpoint PRIVATE -O1)
target_compile_options(moerun_backend_core PRIVATE -O1)

enable_testing()
add_subdirectory(${PROJECT_SOURCE_DIR}/tests/conformance conformance)
moerun_program(trace_logits
  SOURCES trace_logits.cpp ${PROJECT_SOURCE_DIR}/src/cli/npy_writer.cpp
  LINKS moerun_engine)

list(JOIN CMAKE_CROSSCOMPILING_EMULATOR " " emulator)
file(GENERATE OUTPUT emulate CONTENT "#!/bin/sh\nexec ${emulator} \"$@\"\n"
  FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
file(GENERATE OUTPUT moerun
  CONTENT "#!/bin/sh\nexec ${emulator} '$<TARGET_FILE:trace_logits>' \"$@\"\n"
  FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
