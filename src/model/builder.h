// The parts that families share. Names follow MLX, and are relative to a layer.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/weight_source.h"
#include "model/description.h"
#include "model/rope.h"

namespace moerun {

// What a family describes a model from.
struct ModelSource {
  const Config& config;  // Of the text model: `text_config`, if the file has that section.
  WeightSource& weights;
  std::optional<bool> tied{};  // What the file's top level says of the embedding and the head.
  int context = 0;             // 0 for the model's own.
};

struct NormOptions {
  std::string mixer = "input_layernorm";
  std::string feed_forward = "post_attention_layernorm";
  std::string last = "model.norm";
  std::string epsilon_key = "rms_norm_eps";
  bool layer_norm = false;
};

struct TrunkOptions {
  std::string prefix{};  // Goes before "model." and "lm_head".
  RopeOptions rope{};
  double embedding_scale = 1;
  double residual_scale = 1;
  double logit_scale = 1;
  bool tied_by_default = false;
  bool head_biased = false;
  // Last, because GCC 12 destroys a nested aggregate twice if a later initializer throws.
  NormOptions norms{};
};

enum class HeadNorm : std::uint8_t { none, weighted, weightless };

struct AttentionOptions {
  bool biased = false;
  bool output_biased = biased;
  int window = 0;
  int segment = 0;
  double scale = 0;  // 0 for 1 / sqrt(head_size).
  HeadNorm head_norm = HeadNorm::none;
  std::string norm_name = "norm";  // Follows "q_" and "k_".
  std::string output = "o_proj";
  bool sinks = false;
  bool rotary = true;
  bool gated = false;  // In q_proj, each head's rows are followed by those of its gate.
};

// Where a maker keeps the three projections.
struct MlpLayout {
  Layout gate = {};
  Layout up = {};
  Layout down = {};
};

MlpLayout module_per_expert(const std::string& list, const std::string& gate, const std::string& up,
                            const std::string& down);

// One stack holds the rows of gate and then those of up.
MlpLayout fused_stacks(const std::string& gate_and_up, const std::string& down,
                       bool transposed = false);

struct MlpOptions {
  std::string module;  // MLX's parent of gate_proj, up_proj and down_proj.
  int width = 0;
  bool biased = false;
  Activation activation = {};
  MlpLayout original = {};
  bool fused = false;  // MLX too has input_linear, with gate and then up, and output_linear.
};

struct RouterOptions {
  std::string module;
  RouterRule rule = RouterRule::softmax_of_chosen;
  bool biased = false;
  std::string selection_bias{};  // A tensor's name, if there is one.
  double jitter = 0;
  double weight_scale = 1;
};

struct SharedOptions {
  MlpOptions mlp;
  std::string gate{};  // A module's name, if there is one.
};

// Builds a model layer by layer. Blocks are read for the layer that add_layer will add next.
class ModelBuilder {
 public:
  explicit ModelBuilder(const ModelSource& source, const TrunkOptions& options = {});

  [[nodiscard]] int layer() const { return model_.layers(); }
  [[nodiscard]] bool needs_layer() const { return layer() < layer_count_; }

  // The layer's entry in `layer_types`, if the config has that list.
  [[nodiscard]] std::string layer_type(const std::string& fallback) const;

  // For a family that has no windows: throws an Error if the config asks for one.
  void refuse_window() const;

  Attention attention(const AttentionOptions& options);
  ShortConvolution short_convolution();
  Mamba2 mamba2();
  DeltaRule delta_rule();

  GatedMlp dense_mlp(const MlpOptions& options);
  RoutedExperts routed_experts(const RouterOptions& router, const MlpOptions& experts,
                               const std::optional<SharedOptions>& shared = std::nullopt);

  // Two blocks, each after its norm.
  void add_layer(Operation mixer, Operation feed_forward);

  // Adds the final norm and the head.
  ModelDescription finish() &&;

 private:
  [[nodiscard]] std::string scope() const;
  Norm norm(const std::string& module, int size, Role role = Role::norm);
  Norm stream_norm(const std::string& module, Role role = Role::norm);
  GatedMlp gated_mlp(const MlpOptions& options, int count);

  void check_attention_type(const AttentionOptions& options) const;
  void add_head_norms(Attention& block, const AttentionOptions& options);
  Linear mixer_input(const std::string& module, int rows, bool biased);
  Linear mixer_output(const std::string& module, int columns, bool biased);
  Convolution convolution(const std::string& module, int channels, std::string_view width_key,
                          bool biased);
  Decay decay(const std::string& module, int heads);

  const Config& config_;
  WeightSource& weights_;
  TrunkOptions trunk_;
  int layer_count_;
  std::string_view layer_types_key_;
  std::vector<std::string> layer_types_;
  int heads_;
  int head_size_;
  bool tied_;
  RopePtr rope_;
  std::vector<int> head_order_;  // As in Positions.
  int turned_ = 0;               // Likewise.
  ModelDescription model_;
};

}  // namespace moerun
