// The parts that families share. Names follow transformers, and are relative to a layer.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/weight_source.h"
#include "model/description.h"

namespace moerun {

struct TrunkOptions {
  double default_theta = 10000;
  double embedding_scale = 1;
  double residual_scale = 1;
  double logit_scale = 1;
};

struct AttentionOptions {
  bool biased = false;
  int window = 0;
  double scale = 0;  // 0 for 1 / sqrt(head_size).
  bool head_norms = false;
  bool sinks = false;
};

// Where a maker keeps the experts' three projections.
struct MlpLayout {
  Layout gate = {};
  Layout up = {};
  Layout down = {};
};

MlpLayout module_per_expert(const std::string& list, const std::string& gate, const std::string& up,
                            const std::string& down);

struct MlpOptions {
  std::string module;  // MLX's parent of gate_proj, up_proj and down_proj.
  int width = 0;
  bool biased = false;
  Activation activation = {};
  MlpLayout original = {};
};

struct RouterOptions {
  std::string module;
  RouterRule rule = RouterRule::softmax_of_chosen;
  bool biased = false;
};

// Builds a model layer by layer. Blocks are read for the layer that add_layer will add next.
class ModelBuilder {
 public:
  ModelBuilder(const Config& config, WeightSource& weights, const TrunkOptions& options = {});

  [[nodiscard]] int layer() const { return static_cast<int>(model_.layers.size()); }
  [[nodiscard]] bool needs_layer() const { return layer() < layer_count_; }

  // The layer's entry in `layer_types`, if the config has that list.
  [[nodiscard]] std::string layer_type(const std::string& fallback) const;

  // For a family that has no windows: throws an Error if the config asks for one.
  void refuse_window() const;

  Attention attention(const AttentionOptions& options);
  GatedMlp dense_mlp(const MlpOptions& options);
  RoutedExperts routed_experts(const RouterOptions& router, const MlpOptions& experts);
  void add_layer(Mixer mixer, FeedForward feed_forward);

  // Adds the final norm and the head.
  ModelDescription finish() &&;

 private:
  [[nodiscard]] std::string scope() const;
  Norm norm(const std::string& module, int size, Role role = Role::norm, float multiplier = 1);
  GatedMlp gated_mlp(const MlpOptions& options, int count, float output_multiplier);

  const Config& config_;
  WeightSource& weights_;
  int layer_count_;
  std::vector<std::string> layer_types_;
  int heads_;
  int head_size_;
  bool tied_;
  ModelDescription model_;
};

}  // namespace moerun
