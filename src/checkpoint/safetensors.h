#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace moerun {

using TensorShape = std::vector<std::int64_t>;

struct Tensor {
  std::string name;
  std::string file;
  std::string type;  // As safetensors spells it: "BF16", "U32".
  TensorShape shape;
  // All the bytes that the type and shape call for, at any alignment. Keeps the file mapped.
  std::shared_ptr<const std::uint8_t> data;
  std::uint64_t bytes = 0;

  // Takes its pages out of this process's resident memory. Reading them again brings them back.
  void release_pages() const;
};

using Tensors = std::map<std::string, Tensor, std::less<>>;

// Maps a checkpoint: model.safetensors, or else the files that its index lists, or else every
// model*.safetensors. Throws an Error that names a missing, cut or inconsistent file.
Tensors map_tensors(const std::filesystem::path& folder);

}  // namespace moerun
