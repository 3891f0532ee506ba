#include <array>
#include <cmath>
#include <map>

#include "base/fail.h"
#include "base/parse_number.h"
#include "model/families/families.h"

namespace moerun {
namespace {

constexpr std::string_view kSliding = "sliding_attention";
constexpr std::string_view kFull = "full_attention";
constexpr std::string_view kPerLayer = "per_layer_config";
constexpr RopeOptions kSlidingRope{.layer_type = kSliding};
constexpr RopeOptions kFullRope{
    .default_theta = 1e6, .layer_type = kFull, .default_proportion = 0.25};
constexpr Activation kGelu{.curve = Curve::gelu};

void refuse_other_gemmas(const Config& config) {
  // E2B and E4B have the first two. Where the first is absent, it is 256.
  if (config.get<int>("hidden_size_per_layer_input") != 0) {
    config.reject("hidden_size_per_layer_input", "inputs for each layer are not supported");
  }
  config.allow_only("num_kv_shared_layers", 0);
  config.allow_only<std::string>("use_bidirectional_attention", "vision");
  config.allow_only<std::string>("hidden_activation", "gelu_pytorch_tanh");
}

// The maker multiplies in the weights' type.
float embedding_scale(const Config& config) {
  const float scale = std::sqrt(static_cast<float>(config.size("hidden_size")));
  const auto type = config.get<std::string>(config.spelling("dtype", "torch_dtype"), "bfloat16");
  const FloatType stored = type == "float32"   ? FloatType::f32
                           : type == "float16" ? FloatType::f16
                                               : FloatType::bf16;
  std::array<std::uint8_t, sizeof scale> bytes{};
  write_float(stored, bytes.data(), 0, scale);
  return read_float(stored, bytes.data(), 0);
}

// The attention of each layer. The maker gives the full layers' heads at the top level, and
// transformers saves them in a section for each layer that differs.
class Attentions {
 public:
  explicit Attentions(const ModelSource& source)
      : config_(source.config), context_(source.context) {
    if (!config_.has(kPerLayer)) {
      return;
    }
    const Config layers = config_.section(kPerLayer);
    for (const std::string& key : layers.keys()) {
      const Config own = layers.section(key);
      for (const std::string& field : own.keys()) {
        if (field != "head_dim" && field != "num_key_value_heads") {
          own.reject(field, "that may not differ by layer");
        }
      }
      const std::optional<int> layer = parse_number<int>(key);
      if (!layer) {
        layers.reject(key, "its name must be a layer's number");
      }
      overrides_.emplace(*layer, own);
    }
  }

  AttentionOptions of(int layer, bool slides) {
    const bool keys_are_values = !slides && config_.get<bool>("attention_k_eq_v", false);
    const bool is_global = !slides && !config_.has(kPerLayer);
    const Field size = is_global ? Field{config_, "global_head_dim"} : field(layer, "head_dim");
    const Field kv_heads = is_global && keys_are_values && config_.has("num_global_key_value_heads")
                               ? Field{config_, "num_global_key_value_heads"}
                               : field(layer, "num_key_value_heads");
    const int heads = config_.size("num_attention_heads");
    const int head_size = size.config.size(size.key, is_global ? 512 : 256);
    if (head_size % 2 != 0 || head_size > Config::kMaxSize / heads) {
      size.config.reject(size.key, fmt::format("there cannot be {} heads of that size", heads));
    }
    if (heads % kv_heads.config.size(kv_heads.key) != 0) {
      kv_heads.config.reject(kv_heads.key, fmt::format("it must divide the {} heads", heads));
    }
    HeadLayout& layout = layouts_[{slides, head_size}];
    if (!layout.rope) {
      const RopeOptions& rope = slides ? kSlidingRope : kFullRope;
      layout = head_layout(read_positions(config_, head_size, rope, context_), head_size);
    }
    return {.biased = config_.get<bool>("attention_bias", false),
            .window = slides ? config_.size("sliding_window") : 0,
            .scale = 1,
            .head_norm = HeadNorm::weighted,
            .keys_are_values = keys_are_values,
            .normed_values = true,
            .layout = &layout,
            .kv_heads = kv_heads.config.size(kv_heads.key)};
  }

 private:
  struct Field {
    const Config& config;
    std::string_view key;
  };

  [[nodiscard]] Field field(int layer, std::string_view key) const {
    const auto own = overrides_.find(layer);
    return {own != overrides_.end() && own->second.has(key) ? own->second : config_, key};
  }

  const Config& config_;
  int context_;
  std::map<int, Config> overrides_;
  std::map<std::pair<bool, int>, HeadLayout> layouts_;
};

Branch experts_branch(const Config& config, ModelBuilder& model) {
  const int width =
      config.size(config.spelling("moe_intermediate_size", "expert_intermediate_size"));
  RoutedExperts experts = model.routed_experts(
      {.module = "router.proj", .top_k_key = "top_k_experts"},
      {.module = "experts.switch_glu",
       .width = width,
       .activation = kGelu,
       .original = module_per_expert("experts", "gate_proj", "up_proj", "down_proj")});
  experts.expert_scales = model.layer_values("router.per_expert_scale", experts.count());
  const Norm before = model.layer_norm("pre_feedforward_layernorm_2");
  Norm router{model.layer_values("router.scale", config.size("hidden_size")), before.epsilon};
  for (float& gain : router.gain) {
    gain /= std::sqrt(static_cast<float>(router.gain.size()));
  }
  experts.router_norm = std::move(router);
  const Norm after = model.layer_norm("post_feedforward_layernorm_2");
  return {before, std::move(experts), after};
}

Block feed_forward_block(const Config& config, ModelBuilder& model) {
  const MlpOptions dense{
      .module = "mlp", .width = config.size("intermediate_size"), .activation = kGelu};
  Block block;
  block.branches.push_back(model.branch("pre_feedforward_layernorm", model.dense_mlp(dense)));
  if (config.get<bool>("enable_moe_block", false)) {
    block.branches[0].after = model.layer_norm("post_feedforward_layernorm_1");
    block.branches.push_back(experts_branch(config, model));
  }
  block.after = model.layer_norm("post_feedforward_layernorm");
  block.stream_scale = model.layer_values("layer_scalar", 1)[0];
  return block;
}

}  // namespace

ModelDescription describe_gemma4(const ModelSource& source) {
  const Config& config = source.config;
  refuse_other_gemmas(config);
  ModelBuilder model(source, {.prefix = "language_model.",
                              .silu_key = "",
                              .rope = kSlidingRope,
                              .embedding_scale = embedding_scale(config),
                              .logit_cap = config.positive("final_logit_softcapping", 0),
                              .tied_by_default = true});
  Attentions attentions(source);
  while (model.needs_layer()) {
    const bool is_last = model.layer() + 1 == config.size("num_hidden_layers");
    const std::string usual_type(is_last || model.layer() % 6 == 5 ? kFull : kSliding);
    // transformers runs a last layer as full whatever the list says, so a sliding one is refused.
    const bool slides = !is_last && model.layer_type(usual_type) == kSliding;
    Block mixer;
    mixer.branches.push_back(
        model.branch("input_layernorm", model.attention(attentions.of(model.layer(), slides))));
    mixer.after = model.layer_norm("post_attention_layernorm");
    const Block feed_forward = feed_forward_block(config, model);
    model.add_layer({mixer, feed_forward});
  }
  for (const char* unused : {"vision_tower", "embed_vision", "audio_tower", "embed_audio"}) {
    source.weights.skip(unused);
  }
  return std::move(model).finish();
}

}  // namespace moerun
