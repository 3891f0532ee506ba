#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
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
  std::uint64_t tail_zeros = 0;  // How many of them lie in the run of zeros that ends the file.

  // Takes its pages out of this process's resident memory. Reading them again brings them back.
  void release_pages() const;
};

using Tensors = std::map<std::string, Tensor, std::less<>>;

// The tensors in the `size` bytes of one file. Throws an Error that names `file` if they are cut or
// inconsistent.
Tensors read_tensors(const std::string& file, const std::shared_ptr<const std::uint8_t>& bytes,
                     std::uint64_t size);

// Maps the files that choose_weight_files picks. Throws an Error that names a missing or damaged
// one.
Tensors map_tensors(const std::filesystem::path& folder);

// Throws the Error for a download that set its file's size, and then stopped.
[[noreturn]] void refuse_zero_tail(const std::string& file, std::string_view extent);

}  // namespace moerun
