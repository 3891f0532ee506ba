cmake_minimum_required(VERSION 3.25)
project(moerun VERSION 0.1.0 LANGUAGES CXX)

option(MOERUN_TESTS "Build the tests" ON)
set(MOERUN_CUDA AUTO CACHE STRING "Build the CUDA backend: ON, OFF, or AUTO to look for nvcc")
option(MOERUN_HIP "Build the GPU backend for AMD cards, in place of CUDA" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2")
# The same objects serve the program and a shared library.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

include(cmake/targets.cmake)
if(MOERUN_HIP)
  include(cmake/hip.cmake)
else()
  include(cmake/cuda.cmake)
endif()

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)
find_package(nlohmann_json 3.11 REQUIRED)

# The layers, lowest first. Each links only to those before it.
foreach(layer base checkpoint text model backend engine runner server cli)
  add_subdirectory(src/${layer})
endforeach()

add_subdirectory(benchmarks)

if(MOERUN_TESTS)
  enable_testing()
  find_package(GTest REQUIRED)
  foreach(suite base checkpoint hub text jinja model backend conformance engine server cli)
    add_subdirectory(tests/${suite})
  endforeach()
endif()
