#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/quantization_block.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/stored_matrix.h"
#include "checkpoint/weight_source.h"

namespace moerun {

// The weights of a checkpoint folder, in its maker's layout or in MLX's.
class FileWeights final : public WeightSource {
 public:
  FileWeights(const std::filesystem::path& folder, const Config& config);

  Linear linear(const LinearRequest& request) override;
  std::vector<float> vector(const VectorRequest& request) override;
  void skip(const std::string& module) override;

  [[nodiscard]] const Tensors& tensors() const { return tensors_; }

  // Throws an Error if a tensor was neither asked for nor skipped: the model would be a wrong one.
  void check_all_used() const;

 private:
  // A module's `.weight`, and `.scales` and `.biases` if it is quantized.
  struct Module {
    Format format;
    StoredRows rows;
  };

  Linear read_any_layout(const LinearRequest& request);
  void skip_tied_copy(const std::string& embedding, const std::string& head);
  Linear read_whole(const LinearRequest& request, const std::string& module);
  Linear read_per_expert(const LinearRequest& request, const ModulePerExpert& layout);
  Linear read_fused(const LinearRequest& request, const FusedStack& layout);

  // `rows` is the shape without its columns. `entry` is the module's key in the quantization block.
  Module read_module(const std::string& module, const std::string& entry, const TensorShape& rows,
                     int columns);
  std::vector<float> read_floats(const std::string& name, const TensorShape& shape);

  // Marks a tensor as used. `reason` says where the expected shape comes from.
  const Tensor& take(const std::string& name, const TensorShape& shape,
                     std::string_view reason = "");

  std::string folder_;
  QuantizationBlock quantization_;
  Tensors tensors_;
  std::unordered_set<const Tensor*> used_;
  std::vector<const Tensor*> taken_;  // For the matrix that is being read.
};

}  // namespace moerun
