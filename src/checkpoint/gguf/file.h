#pragma once

#include <functional>
#include <string>

#include "checkpoint/gguf/metadata.h"
#include "checkpoint/tensor.h"

namespace moerun::gguf {

constexpr std::int64_t kMaxTensors = 65'536;

using Opener = std::function<StoredBytes(const std::string& name)>;

// The headers of a GGUF model: one file, or the parts of a split one.
struct File {
  // `name` is that of any part. Throws an Error that names the part and the cause if one is missing
  // or damaged, has a type that moerun lacks, or is no language model.
  static File open(const std::string& name, const Opener& open_part);

  [[nodiscard]] const Config& keys() const { return metadata.keys(); }
  [[nodiscard]] const std::string& name() const { return keys().file(); }  // Of the first part.
  [[nodiscard]] std::string architecture() const;

  Metadata metadata;
  Tensors tensors;
};

}  // namespace moerun::gguf
