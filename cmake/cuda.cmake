# Enables CUDA where MOERUN_CUDA asks for it, and sets MOERUN_HAS_CUDA and MOERUN_TENSOR_TIERS.

set(MOERUN_HAS_CUDA OFF)
if(MOERUN_CUDA)
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
  execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner ERROR_QUIET)
  if(NOT CMAKE_CUDA_COMPILER)
    set(obstacle "nvcc was not found")
  elseif(banner MATCHES "release ([0-9.]+)" AND CMAKE_MATCH_1 VERSION_LESS 12.0)
    set(obstacle "${CMAKE_CUDA_COMPILER} is release ${CMAKE_MATCH_1}, and 12.0 is the least needed")
  else()
    set(MOERUN_HAS_CUDA ON)
  endif()
  if(obstacle AND NOT MOERUN_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "MOERUN_CUDA is ${MOERUN_CUDA}, but ${obstacle}")
  elseif(obstacle AND CMAKE_CUDA_COMPILER)
    message(NOTICE "Building without CUDA: ${obstacle}")
    # Look again next time, when a newer toolkit may be there.
    unset(CMAKE_CUDA_COMPILER CACHE)
  endif()
endif()
if(NOT MOERUN_HAS_CUDA)
  return()
endif()

# One architecture by default: that of this machine's first GPU, or else Hopper's.
if(NOT CMAKE_CUDA_ARCHITECTURES)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capability ERROR_QUIET)
  set(CMAKE_CUDA_ARCHITECTURES 90)
  if(capability MATCHES "^([0-9]+)\\.([0-9])" AND CMAKE_MATCH_1 GREATER_EQUAL 7)
    set(CMAKE_CUDA_ARCHITECTURES ${CMAKE_MATCH_1}${CMAKE_MATCH_2})
  endif()
endif()
# On Hopper the sm90 tier uses wgmma, which only the target 90a has.
list(TRANSFORM CMAKE_CUDA_ARCHITECTURES REPLACE "^90(-real)?$" "90a-real")
# A build that includes a card older than sm_80 has the portable tier alone.
set(MOERUN_TENSOR_TIERS ON)
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)[5-7][0-9]")
  set(MOERUN_TENSOR_TIERS OFF)
endif()

enable_language(CUDA)
find_package(CUDAToolkit 12.0 REQUIRED)
# Debian 12's CMake is one release too old to know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
