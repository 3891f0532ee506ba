moerun_library(moerun_reference
  SOURCES blocks.cpp recurrent.cpp reference.cpp
  LINKS moerun_backend_core moerun_model)

# -O2 does not vectorize the dot product.
set_source_files_properties(blocks.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
