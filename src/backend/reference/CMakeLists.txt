file(GLOB sources CONFIGURE_DEPENDS *.cpp)
moerun_library(moerun_reference SOURCES ${sources} LINKS moerun_backend_core moerun_model)

# -O2 does not vectorize the dot product.
set_source_files_properties(arithmetic.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
