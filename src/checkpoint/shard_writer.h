// Writes the safetensors files of a checkpoint.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "checkpoint/matrix.h"
#include "checkpoint/tensor.h"

namespace moerun {

// A matrix and the tensors that hold it. Floats are the tensor `name`. Codes are too, and their
// scales and biases take the place of its last word, "weight".
struct OutputTensor {
  std::string name;
  TensorShape shape;  // Of the values. It ends with the matrix's columns if they are quantized.
  MatrixPtr values;
  const char* type = nullptr;  // What the bytes are, if they only pass for floats in `values`.
};

// Called before each tensor with the bytes written so far. It may throw, to stop the writing.
using WriteProgress = std::function<void(const std::string& tensor, std::int64_t bytes)>;

constexpr std::int64_t kShardBytes = std::int64_t{5} << 30;

// Writes model.safetensors, or numbered shards of at most `shard_bytes` unless one matrix is
// larger, and their index. Tensors under "mtp." get a file of their own. Rows are read a few at a
// time, on every core.
void write_shards(const std::filesystem::path& folder, const std::vector<OutputTensor>& tensors,
                  const WriteProgress& progress, std::int64_t shard_bytes = kShardBytes);

}  // namespace moerun
