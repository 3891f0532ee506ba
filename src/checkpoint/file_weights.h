#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/quantization_block.h"
#include "checkpoint/tensor_table.h"
#include "checkpoint/weight_source.h"

namespace moerun {

// The weights of a checkpoint folder, in its maker's layout or in MLX's.
class FileWeights final : public WeightSource {
 public:
  FileWeights(const std::filesystem::path& folder, const Config& config);

  Linear linear(const LinearRequest& request) override;
  std::vector<float> vector(const VectorRequest& request) override;
  std::vector<std::int64_t> integers(const IntegerRequest& request) override;
  void skip(const std::string& module) override { tensors_.skip_under(module); }

  [[nodiscard]] const TensorTable& tensors() const { return tensors_; }
  void check_all_used() const { tensors_.check_all_used(); }

 private:
  Linear read_any_layout(const LinearRequest& request);
  void skip_tied_copy(const std::string& embedding, const std::string& head);
  Linear read_per_expert(const LinearRequest& request, const ModulePerExpert& layout);
  Linear read_shards(const LinearRequest& request);
  Linear read_fused(const LinearRequest& request, const FusedStack& layout);
  MatrixPtr read_fused_matrix(const LinearRequest& request, const FusedStack& layout);

  // One module, whose tensors start with the experts if it is a stack. `entry` is its key in the
  // quantization block.
  Linear read_module(const LinearRequest& request, const std::string& module,
                     const std::string& entry, bool is_stack);
  MatrixPtr read_mlx_module(const std::string& module, const std::string& entry, MatrixShape shape,
                            const TensorShape& rows);
  void skip_bias_of_zeros(const std::string& name, const TensorShape& shape);

  QuantizationBlock quantization_;
  TensorTable tensors_;
};

}  // namespace moerun
