#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/stored_bytes.h"

namespace moerun {

using TensorShape = std::vector<std::int64_t>;

struct Tensor {
  std::string name;
  std::string file;
  std::string type;             // As its kind of file spells it: "BF16", "U32", "Q4_K".
  TensorShape shape;            // The slowest dimension first.
  StoredBytes data;             // All that the type and shape call for.
  std::int64_t tail_zeros = 0;  // How many of those lie in the run of zeros that ends the file.
};

using Tensors = std::map<std::string, Tensor, std::less<>>;

}  // namespace moerun
