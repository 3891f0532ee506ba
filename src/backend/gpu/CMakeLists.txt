# What plans memory and kernels is in every build.
file(GLOB blocks CONFIGURE_DEPENDS blocks/*.cpp)
moerun_library(moerun_gpu OWN_HEADERS
  SOURCES
    ${blocks} attention_plan.cpp draft_head.cpp expert_caches.cpp head.cpp pass.cpp plan.cpp product_plan.cpp stage_model.cpp step_lists.cpp
    stream_mix.cpp weight_placer.cpp kernels/formats/packed_matrix.cpp
  LINKS moerun_backend_core)
if(NOT MOERUN_HAS_CUDA AND NOT MOERUN_HIP AND NOT MOERUN_EMULATED_GPU)
  target_sources(moerun_gpu PRIVATE absent.cpp)
  target_compile_definitions(moerun_gpu PRIVATE MOERUN_GPU_KERNELS=none)
  return()
endif()
target_sources(moerun_gpu PRIVATE
  draft_queue.cpp find_card.cpp gpu_backend.cpp host_memory.cpp part_copier.cpp runtime.cpp stage.cpp step_mail.cpp
  uploader.cpp)

# A kernel's file name says which tiers it is for: the portable one, the two with tensor cores, or all.
file(GLOB kernels CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} kernels/*/*.cu)
if(MOERUN_TENSOR_TIERS)
  target_compile_definitions(moerun_gpu PRIVATE MOERUN_GPU_KERNELS=tensor)
  target_sources(moerun_gpu PRIVATE kernels/products/tensor.cpp)
  # A tuned decoder's products take some seconds to compile, so each gets a source file. The others
  # have fewer kernels, and share the cost of reading the headers.
  foreach(group
      bf16 q4 q8 mxfp4 nvfp4 fp8 int4 q4_0 q5_0 q8_0 q5_1 iq4_nl q4_k q5_k q6_k iq4_xs
      affine+wide_affine+zero_point mxfp8+q2_k+nested_centred iq2_xs+iq3_xxs+iq3_s)
    string(REPLACE + ";" decoders ${group})
    list(GET decoders 0 first)
    list(TRANSFORM decoders REPLACE "(.+)"
      "template struct moerun::gpu::TensorProducts<moerun::gpu::DecoderKind::\\1>")
    list(JOIN decoders ";\n" lines)
    file(CONFIGURE OUTPUT products_${first}.cu CONTENT
      "#include \"backend/gpu/kernels/products/tensor.cuh\"\n${lines};\n")
    list(APPEND kernels ${CMAKE_CURRENT_BINARY_DIR}/products_${first}.cu)
  endforeach()
else()
  target_compile_definitions(moerun_gpu PRIVATE MOERUN_GPU_KERNELS=portable)
  list(FILTER kernels EXCLUDE REGEX /tensor)
endif()

if(MOERUN_HIP)
  moerun_add_hip_kernels(moerun_gpu ${kernels})
  return()
endif()

target_sources(moerun_gpu PRIVATE ${kernels})
if(MOERUN_EMULATED_GPU)
  moerun_emulate_kernels(moerun_gpu ${kernels})
  return()
endif()
list(FILTER kernels INCLUDE REGEX /portable)
set_source_files_properties(${kernels} PROPERTIES COMPILE_DEFINITIONS MOERUN_PORTABLE_KERNELS)
target_link_libraries(moerun_gpu PRIVATE CUDA::cudart_static)
target_compile_options(moerun_gpu PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr>)
