#pragma once

#include <optional>
#include <string>

#include "checkpoint/config.h"
#include "checkpoint/format.h"

namespace moerun {

// The `mode` that MLX gives a quantized format.
std::string mlx_mode(const Format& format);

// What the shapes of a maker's tensors do not tell.
struct MakersScheme {
  bool is_awq = false;             // Or else GPTQ, for a module that has `qweight`.
  bool zeros_are_less_one = true;  // As GPTQ's first version stores them.
  int block_rows = 128;  // Of the blocks that share a scale, if the last ones are partial.
  int block_columns = 128;
};

// What config.json says about quantized weights: MLX's `quantization` block, or a maker's
// `quantization_config`.
class QuantizationBlock {
 public:
  // Throws an Error for a method that we cannot read, such as bitsandbytes.
  explicit QuantizationBlock(const Config& config);

  // Whether the experts are MXFP4 unless overridden.
  [[nodiscard]] bool declares_mxfp4() const { return mxfp4_; }

  [[nodiscard]] const MakersScheme& scheme() const { return scheme_; }

  // Whether the module has an entry of its own.
  [[nodiscard]] bool overrides(const std::string& module) const;

  // The format of a module that has scales. The block does not give the type of affine scales.
  [[nodiscard]] Format format_of(const std::string& module) const;

  // Throws an Error if the module's own entry calls for scales.
  void expect_floats(const std::string& module) const;

 private:
  Config config_;
  std::optional<Config> block_;  // MLX's.
  MakersScheme scheme_;
  bool mxfp4_ = false;
};

}  // namespace moerun
