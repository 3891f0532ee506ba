#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/file.h"

namespace moerun::gguf {

// Fills in the fields of a config. Making one writes those that all architectures share. A `key`
// is what follows the architecture's name, and one that is zero counts as absent.
class ConfigWriter {
 public:
  explicit ConfigWriter(const File& file);

  Json& operator[](const char* field) { return config_[field]; }
  [[nodiscard]] const Json& config() const { return config_; }

  // A size, or 0. A list has one for each layer, and those that are not zero must agree.
  [[nodiscard]] int size(std::string_view key) const;
  [[nodiscard]] int needed_size(std::string_view key) const;
  [[nodiscard]] double real(std::string_view key) const;
  [[nodiscard]] bool flag(std::string_view key, bool fallback) const;
  [[nodiscard]] std::vector<double> numbers(std::string_view key) const;

  // These write the field if the key is there.
  void copy_size(const char* field, std::string_view key);
  void copy_real(const char* field, std::string_view key);

  [[nodiscard]] int layers() const { return layers_; }
  [[nodiscard]] int head_size() const { return head_size_; }

  // Those of the layers that have, or lack, a tensor such as "attn_q.bias".
  [[nodiscard]] std::vector<int> layers_with(std::string_view tensor, bool has = true) const;
  [[nodiscard]] bool has(std::string_view tensor) const { return !layers_with(tensor).empty(); }

  // Writes layer_types: `kind` for the layers that have the tensor, and full attention elsewhere.
  void mark_layers(std::string_view tensor, const char* kind);

  // Writes rope_scaling. `usual_type` is that of a factor which has none.
  void write_rope_scaling(const std::string& usual_type, bool usually_truncates);

  // Throws an Error that names the key.
  [[noreturn]] void reject(std::string_view key, std::string_view complaint) const {
    file_.keys().reject(full(key), complaint);
  }

  [[nodiscard]] const File& file() const { return file_; }

 private:
  [[nodiscard]] std::string full(std::string_view key) const;
  void write_rope_factors(const char* short_tensor, const char* long_tensor);

  const File& file_;
  std::string prefix_;
  Json config_;
  int layers_ = 0;
  int head_size_ = 0;
};

}  // namespace moerun::gguf
