moerun_library(moerun_checkpoint JOINED
  SOURCES
    checkpoint.cpp config.cpp conversion.cpp damage.cpp file_weights.cpp format.cpp grid_groups.cpp
    makers_formats.cpp matrix.cpp new_folder.cpp output_file.cpp quantization.cpp
    quantization_block.cpp quantize.cpp row_readers.cpp safetensors.cpp shard_writer.cpp
    stored_bytes.cpp stored_matrix.cpp synthetic_matrix.cpp synthetic_weights.cpp tensor_table.cpp
    transposed_array.cpp weight_files.cpp
    gguf/architectures.cpp gguf/block_matrix.cpp gguf/config_writer.cpp gguf/documents.cpp
    gguf/file.cpp gguf/metadata.cpp gguf/names.cpp gguf/tensor_names.cpp gguf/types.cpp
    gguf/weights.cpp gguf/widened_types.cpp
  LINKS moerun_base)

# Every weight passes through these loops, which -O2 does not vectorize.
set_source_files_properties(matrix.cpp quantize.cpp row_readers.cpp synthetic_matrix.cpp
  transposed_array.cpp gguf/types.cpp gguf/widened_types.cpp
  PROPERTIES COMPILE_OPTIONS $<$<CONFIG:Release>:-O3>)

add_subdirectory(hub)
