if(NOT MOERUN_HAS_CUDA AND NOT MOERUN_HIP)
  moerun_library(moerun_gpu SOURCES absent.cpp LINKS moerun_backend_core)
  return()
endif()

set(shared_kernels
  kernels/attention.cu kernels/convolution.cu kernels/recurrent_step.cu kernels/repack.cu
  kernels/residual.cu kernels/routing.cu kernels/sampler.cu)
set(portable_kernels attention.cu batch_product.cu recurrent_scan.cu vector_product.cu)
list(TRANSFORM portable_kernels PREPEND kernels/portable/)
set(tensor_kernels
  batch_product.cu decode_attention.cu prefill_attention.cu recurrent_scan.cu tiled_product.cu
  vector_product.cu)
list(TRANSFORM tensor_kernels PREPEND kernels/tensor/)

moerun_library(moerun_gpu
  SOURCES
    device_model.cpp find_device.cpp forward.cpp gpu_backend.cpp runtime.cpp step_input.cpp
    uploader.cpp weight_placer.cpp workspace.cpp kernels/tiers.cpp
  LINKS moerun_backend_core)
target_compile_definitions(moerun_gpu PRIVATE MOERUN_TENSOR_TIERS=$<BOOL:${MOERUN_TENSOR_TIERS}>)

if(MOERUN_HIP)
  moerun_add_hip_kernels(moerun_gpu ${shared_kernels} ${portable_kernels})
  return()
endif()

target_sources(moerun_gpu PRIVATE ${shared_kernels} ${portable_kernels})
if(MOERUN_TENSOR_TIERS)
  target_sources(moerun_gpu PRIVATE ${tensor_kernels})
endif()
set_source_files_properties(${portable_kernels} PROPERTIES
  COMPILE_DEFINITIONS MOERUN_PORTABLE_KERNELS)
target_link_libraries(moerun_gpu PUBLIC CUDA::cudart_static)
target_compile_options(moerun_gpu PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
