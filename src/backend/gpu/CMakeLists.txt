if(NOT MOERUN_HAS_CUDA)
  moerun_library(moerun_gpu SOURCES absent.cpp LINKS moerun_backend_core)
  return()
endif()
