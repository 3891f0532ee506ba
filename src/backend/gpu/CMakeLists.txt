if(NOT MOERUN_HAS_CUDA)
  moerun_library(moerun_gpu SOURCES absent.cpp LINKS moerun_backend_core)
  return()
endif()

moerun_library(moerun_gpu
  SOURCES
    device_model.cpp find_device.cpp forward.cpp gpu_backend.cpp runtime.cpp step_input.cpp
    uploader.cpp weight_placer.cpp workspace.cpp
    kernels/batch_product.cu
    kernels/convolution.cu kernels/decode_attention.cu kernels/prefill_attention.cu
    kernels/recurrent_scan.cu kernels/recurrent_step.cu kernels/repack.cu kernels/residual.cu
    kernels/routing.cu kernels/sampler.cu kernels/tiled_product.cu kernels/vector_product.cu
  LINKS moerun_backend_core CUDA::cudart_static)
target_compile_options(moerun_gpu PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
