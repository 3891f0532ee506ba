moerun_library(moerun_reference
  SOURCES arithmetic.cpp attention.cpp cache.cpp feed_forward.cpp recurrent.cpp reference.cpp
  LINKS moerun_backend_core moerun_model)

# -O2 does not vectorize the dot product.
set_source_files_properties(arithmetic.cpp PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)
