#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <numeric>
#include <string>
#include <vector>

#include "checkpoint/stored_bytes.h"

namespace moerun {

using TensorShape = std::vector<std::int64_t>;

inline std::int64_t value_count(const TensorShape& shape) {
  return std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
}

class FileData;

struct Tensor {
  std::string name;
  std::string file;
  std::string type;                  // As its kind of file spells it: "BF16", "U32", "Q4_K".
  TensorShape shape;                 // The slowest dimension first.
  StoredBytes data;                  // All that the type and shape call for.
  std::shared_ptr<FileData> home{};  // What holds those bytes, at `offset`.
  std::int64_t offset = 0;
};

using Tensors = std::map<std::string, Tensor, std::less<>>;

}  // namespace moerun
