// The parts that families share. Names follow MLX, and are relative to a layer.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "checkpoint/weight_source.h"
#include "model/description.h"
#include "model/rope.h"

namespace moerun {

enum class DraftHeadSearch : std::uint8_t {
  none,
  in_files,   // Whatever the config says: many name a head that their files lack, and some none.
  in_config,  // For weights that are made up.
};

// What a family describes a model from.
struct ModelSource {
  const Config& config;  // Of the text model: `text_config`, if the file has that section.
  WeightSource& weights;
  std::optional<bool> tied{};  // What the file's top level says of the embedding and the head.
  int context = 0;             // 0 for the model's own.
  DraftHeadSearch draft_head = DraftHeadSearch::none;
};

// With several streams, the first three name the mixes that hold the norms.
struct NormOptions {
  std::string mixer = "input_layernorm";
  std::string feed_forward = "post_attention_layernorm";
  std::string last = "norm";
  std::string epsilon_key = "rms_norm_eps";
  bool layer_norm = false;
};

struct TrunkOptions {
  std::string_view prefix{};  // Goes before `body` and "lm_head".
  std::string_view body = "model.";
  std::string_view embedding = "embed_tokens";
  std::string_view silu_key = "hidden_act";  // A field that may only name SiLU, or nothing.
  int streams = 1;
  RopeOptions rope{};
  double embedding_scale = 1;
  double residual_scale = 1;
  double logit_scale = 1;
  double logit_cap = 0;
  bool tied_by_default = false;
  bool head_biased = false;
  std::span<const std::string> layer_types{};  // In place of the config's list and its count.
  // Last, because GCC 12 destroys a nested aggregate twice if a later initializer throws.
  NormOptions norms{};
};

enum class HeadNorm : std::uint8_t { none, weighted, weightless, over_all_heads };

struct AttentionOptions {
  std::string_view module = "self_attn";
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
  bool keys_are_values = false;
  bool normed_values = false;  // Without a gain.
  bool indexed = false;
  // For a layer whose heads are not those of the config's top level.
  const HeadLayout* layout = nullptr;
  int kv_heads = 0;
};

// A module's name, and the names of the config's fields for it.
struct MambaOptions {
  std::string module = "mamba";
  std::string_view heads = "mamba_n_heads";
  std::string_view head_size = "mamba_d_head";
  std::string_view state_size = "mamba_d_state";
  std::string_view groups = "mamba_n_groups";
  int default_groups = 1;
  std::string_view convolution_width = "mamba_d_conv";
  std::string_view convolution_bias = "mamba_conv_bias";
  std::string_view bias = "mamba_proj_bias";
};

struct DeltaRuleOptions {
  // in_proj_qkvz and in_proj_ba hold, for each key head in turn, its rows of those projections.
  bool by_key_head = false;
  Curve gate_curve = Curve::swish;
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
  std::string module;  // MLX's parent of the projections.
  int width = 0;
  bool biased = false;
  Activation activation = {};
  MlpLayout original = {};
  bool fused = false;  // MLX too has input_linear, with gate and then up, and output_linear.
  bool gated = true;
  std::string_view up = "up_proj";
  std::string_view down = "down_proj";
};

struct RouterOptions {
  std::string module;
  RouterRule rule = RouterRule::softmax_of_chosen;
  bool biased = false;
  std::string selection_bias{};  // A tensor's name, if there is one.
  double jitter = 0;
  double weight_scale = 1;
  double sum_epsilon = 1e-6;
  bool stays_float = false;  // As in LinearRequest.
  std::string_view count_key = "num_experts";
  std::string_view top_k_key = "num_experts_per_tok";
};

// The router that GLM and Nemotron have from DeepSeek-V3, without its groups of experts.
RouterOptions biased_sigmoid_router(const Config& config, const std::string& module);

struct SharedOptions {
  MlpOptions mlp;
  std::string gate{};  // A module's name, if there is one.
};

struct LatentOptions {
  std::string in;
  std::string out;
  int width = 0;
  bool biased = false;
};

// The modules' names are whole.
struct DraftHeadOptions {
  bool is_configured = false;
  std::string layers;  // Goes before a layer's number.
  int first_layer = 0;
  std::vector<std::string> layer_types{"full_attention"};
  std::string join;
  std::string embedding_norm;
  std::string hidden_norm;
  std::string norm;
  bool blanks_first_token = false;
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
  Mamba2 mamba2(const MambaOptions& options = {});
  DeltaRule delta_rule(const DeltaRuleOptions& options = {});
  NgramEmbedding ngram_embedding();

  GatedMlp dense_mlp(const MlpOptions& options);
  RoutedExperts routed_experts(const RouterOptions& router, const MlpOptions& experts,
                               const std::optional<SharedOptions>& shared = std::nullopt,
                               const std::optional<LatentOptions>& latent = std::nullopt);

  // Of the layer: a norm of the residual streams, a tensor, and an operation after its norm or mix.
  Norm layer_norm(const std::string& module);
  std::vector<float> layer_values(const std::string& tensor, int size);
  Branch branch(const std::string& module, Operation operation);

  // Two blocks, each after its norm; and before them any `first`.
  void add_layer(Operation mixer, Operation feed_forward,
                 std::optional<Branch> first = std::nullopt);
  void add_layer(std::vector<Block> blocks);

  // After the model's own layers. `add_one` adds each of the head's, for which `layer` counts from
  // 0 again. A head that cannot be read is left out, with the reason: the model runs without it.
  void add_draft_head(const DraftHeadOptions& options, const std::function<void()>& add_one);

  // Ignores so many layers after the model's own, which only draft.
  void skip_drafting_layers(int count);

  // Adds the final norm and the head.
  ModelDescription finish() &&;

 private:
  [[nodiscard]] std::string in_body(std::string_view name) const;
  [[nodiscard]] std::string scope() const;
  [[nodiscard]] float epsilon() const;

  // `count` times the config's `key`, which must be a size too.
  [[nodiscard]] int times(int count, std::string_view key) const;

  Norm norm(const std::string& module, int size, Role role = Role::norm);
  Norm stream_norm(const std::string& module, Role role = Role::norm);
  Norm mix_norm(const std::string& module, Role role);
  StreamMix stream_mix(const std::string& module, bool injects);
  NgramHash ngram_hash(const std::string& module);
  GatedMlp gated_mlp(const MlpOptions& options, int count, int inputs);

  void check_attention_type(const AttentionOptions& options) const;
  void add_head_norms(Attention& block, const AttentionOptions& options, const HeadLayout& layout);
  Norm head_norm(const std::string& module, const HeadLayout& layout, int heads, Role role);
  Indexer indexer(const std::string& module);
  void read_delta_inputs(DeltaRule& block, const DeltaRuleOptions& options, int channels);
  Linear mixer_input(const std::string& module, int rows, bool biased);
  Linear mixer_output(const std::string& module, int columns, bool biased);
  Convolution convolution(const std::string& module, int channels, std::string_view width_key,
                          bool biased);
  Decay decay(const std::string& module, int heads);

  const Config& config_;
  WeightSource& weights_;
  TrunkOptions trunk_;
  DraftHeadSearch draft_head_search_;
  std::string layers_scope_;
  int first_layer_ = 0;
  int layer_count_;
  std::string_view layer_types_key_;
  std::vector<std::string> layer_types_;
  int heads_;
  bool tied_;
  Positions positions_;
  HeadLayout layout_;
  std::optional<HeadLayout> indexer_layout_;
  ModelDescription model_;
};

}  // namespace moerun
