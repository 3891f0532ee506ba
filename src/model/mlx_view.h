#pragma once

#include <filesystem>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/safetensors.h"
#include "checkpoint/weight_source.h"

namespace moerun {

// How a maker's checkpoint differs from MLX's, where a request's fallback cannot say it.
struct MakersLayout {
  // The maker's name for MLX's "language_model.model.". Its head is then plain "lm_head".
  std::string_view trunk{};
  // With original convolutions, norms store gain - 1. A recurrent mixer's own norm never does.
  bool centred_norms = false;
  // A fallback module that holds the rows of a dense gate and then those of up.
  std::string_view gate_and_up{};
};

// Serves a checkpoint's files as if MLX had converted them. A convolution's taps, which are
// [channels, 1, width] or [channels, width, 1], are one vector. `files` must outlive it.
class MlxView final : public WeightSource {
 public:
  MlxView(WeightSource& files, const std::filesystem::path& folder, const MakersLayout& layout);

  Linear linear(const LinearRequest& request) override;
  std::vector<float> vector(const VectorRequest& request) override;
  void skip(const std::string& module) override { files_.skip(stored_name(module)); }

  // Does for convolutions, which it reads itself, what FileWeights::check_all_used does.
  void check_all_used() const;

 private:
  [[nodiscard]] std::string stored_name(const std::string& name) const;
  std::vector<float> read_taps(const Tensor& tensor, int count);

  WeightSource& files_;
  Tensors tensors_;
  std::set<std::string> unread_biases_;
  MakersLayout layout_;  // Less what these files do not have.
};

}  // namespace moerun
