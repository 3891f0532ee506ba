moerun_library(moerun_backend_core
  SOURCES host_backend.cpp host_info.cpp host_sampling.cpp kernel_choice.cpp logprobs.cpp
  LINKS moerun_base moerun_model)

add_subdirectory(reference)
add_subdirectory(cpu)
add_subdirectory(gpu)

moerun_library(moerun_backend
  SOURCES device.cpp gpu_sharing.cpp tuning_file.cpp
  LINKS moerun_reference moerun_cpu moerun_gpu ${CMAKE_DL_LIBS})
