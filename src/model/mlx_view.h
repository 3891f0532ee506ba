#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/file_weights.h"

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

// Serves a checkpoint's files as if MLX had converted them. `files` must outlive it.
class MlxView final : public WeightSource {
 public:
  MlxView(FileWeights& files, const MakersLayout& layout);

  Linear linear(const LinearRequest& request) override;
  std::vector<float> vector(const VectorRequest& request) override;
  void skip(const std::string& module) override { files_.skip(stored_name(module)); }

 private:
  [[nodiscard]] std::string stored_name(const std::string& name) const;

  FileWeights& files_;
  MakersLayout layout_;  // Less what these files do not have.
};

}  // namespace moerun
