moerun_library(moerun_cpu
  SOURCES arena.cpp attention.cpp convolution.cpp cpu.cpp feed_forward.cpp kernels_avx2.cpp
          kernels_avx512.cpp kernels_neon.cpp kernels_portable.cpp packed_matrix.cpp products.cpp
          recurrent.cpp routing.cpp
  LINKS moerun_backend_core)

# The kernels count on full unrolling and fused multiply-adds, and the loops around them on
# vectorization.
target_compile_options(moerun_cpu PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3> -ffp-contract=fast)
