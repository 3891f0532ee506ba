# Enables CUDA where MOERUN_CUDA asks for it, and sets MOERUN_HAS_CUDA.

set(MOERUN_HAS_CUDA OFF)
if(MOERUN_CUDA)
  find_program(CMAKE_CUDA_COMPILER nvcc HINTS ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
  if(CMAKE_CUDA_COMPILER)
    set(MOERUN_HAS_CUDA ON)
  elseif(NOT MOERUN_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "MOERUN_CUDA is ${MOERUN_CUDA}, but nvcc was not found")
  endif()
endif()
