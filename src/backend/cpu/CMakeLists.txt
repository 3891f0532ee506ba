file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moerun_library(moerun_cpu OWN_HEADERS SOURCES ${sources} LINKS moerun_backend_core)

# The kernels count on full unrolling and fused multiply-adds, and the loops around them on
# vectorization.
target_compile_options(moerun_cpu PRIVATE $<$<NOT:$<CONFIG:Debug>>:-O3> -ffp-contract=fast)
