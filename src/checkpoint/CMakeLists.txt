moerun_library(moerun_checkpoint
  SOURCES
    config.cpp conversion.cpp damage.cpp file_weights.cpp format.cpp grid_groups.cpp matrix.cpp
    new_folder.cpp output_file.cpp quantization_block.cpp quantize.cpp safetensors.cpp
    shard_writer.cpp stored_bytes.cpp stored_matrix.cpp synthetic_matrix.cpp synthetic_weights.cpp
    weight_files.cpp
  LINKS moerun_base)

# Every weight passes through these loops, which -O2 does not vectorize.
set_source_files_properties(matrix.cpp quantize.cpp synthetic_matrix.cpp
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

add_subdirectory(hub)
