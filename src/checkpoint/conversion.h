// Writes a checkpoint as MLX lays it out. Families ask for their weights by MLX's names, so what
// one asks for while it describes a model is the list of what to write.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "checkpoint/shard_writer.h"
#include "checkpoint/weight_source.h"

namespace moerun {

class Conversion {
 public:
  // `source` is the checkpoint's folder, and `format` what most of it is being quantized to.
  Conversion(std::filesystem::path source, Format format);

  void add(const LinearRequest& request, const Linear& linear, bool newly_quantized);
  void add(const VectorRequest& request, const std::vector<float>& values);
  void add(const IntegerRequest& request, const std::vector<std::int64_t>& values);

  // How many float matrices were quantized, and how many had a width that the format does not fit.
  [[nodiscard]] int quantized() const { return quantized_; }
  [[nodiscard]] int unfit() const { return unfit_; }

  // Of all the tensors.
  [[nodiscard]] std::int64_t bytes() const;

  // Makes the folder `target`, with the config and the tokenizer's files, or else nothing.
  void write(const std::filesystem::path& target, const WriteProgress& progress) const;

 private:
  [[nodiscard]] std::string config_text() const;

  std::filesystem::path source_;
  Format format_;
  std::vector<OutputTensor> tensors_;
  std::map<std::string, Format> overrides_;  // The modules that are quantized otherwise.
  int quantized_ = 0;
  int unfit_ = 0;
};

}  // namespace moerun
