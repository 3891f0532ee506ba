// Writes the values of every tensor of a GGUF file to standard output, as f32 in order of name.
#include <cstdio>
#include <exception>

#include "checkpoint/gguf/block_matrix.h"
#include "checkpoint/gguf/file.h"

int main(int argc, char** argv) {
  if (argc != 2) {
    std::fputs("usage: gguf_values FILE\n", stderr);
    return 2;
  }
  try {
    const auto file = moerun::gguf::File::open(argv[1], moerun::StoredBytes::of_file);
    for (const auto& [name, tensor] : file.tensors) {
      const std::vector<float> values = moerun::gguf::values_of(tensor);
      std::fwrite(values.data(), sizeof(float), values.size(), stdout);
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
