#pragma once

#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/file_weights.h"

namespace moerun {

// How a maker's checkpoint differs from MLX's, where a request's fallback cannot say it.
struct MakersLayout {
  // With original convolutions, norms store gain - 1. A recurrent mixer's own norm never does.
  bool centred_norms = false;
  // A fallback module that holds the rows of a dense gate and then those of up.
  std::string_view gate_and_up{};
};

// Serves a checkpoint's files as if MLX had converted them. `files` must outlive it.
class MlxView final : public WeightSource {
 public:
  // Part of a name, which files spell otherwise if any of their names holds `sign`.
  struct Respelling {
    std::string_view ours;
    std::string_view theirs;
    std::string_view sign;
  };

  MlxView(FileWeights& files, const MakersLayout& layout);

  Linear linear(const LinearRequest& request) override;
  std::vector<float> vector(const VectorRequest& request) override;
  std::vector<std::int64_t> integers(const IntegerRequest& request) override;
  void skip(const std::string& module) override;

 private:
  [[nodiscard]] std::string stored_name(std::string name) const;

  FileWeights& files_;
  MakersLayout layout_;  // Less what these files do not have.
  bool transposes_experts_;
  // What comes before "layers.", "lm_head" and "mtp." in these files, and before any name.
  std::optional<std::string> trunk_;
  std::optional<std::string> head_;
  std::string draft_head_;
  std::set<std::string> wrappings_;
  std::vector<Respelling> respellings_;
};

}  // namespace moerun
