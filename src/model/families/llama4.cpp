#include <algorithm>

#include "base/fail.h"
#include "model/families/families.h"

namespace moerun {
namespace {

// The first published configs have a number here, and later ones true or false.
bool has_temperature(const Config& config) {
  constexpr std::string_view kKey = "attn_temperature_tuning";
  try {
    return config.get<int>(kKey, 1) != 0;
  } catch (const Error&) {
    return config.get<bool>(kKey);
  }
}

bool has_rope(const Config& config, int layer) {
  // Despite the list's name, 1 means that the layer has RoPE.
  const auto flags = config.get<std::vector<int>>("no_rope_layers", std::vector<int>{});
  if (flags.empty()) {
    return (layer + 1) % config.size("no_rope_layer_interval", 4) != 0;
  }
  if (layer >= std::ssize(flags)) {
    config.reject("no_rope_layers", "it needs an entry for each layer");
  }
  return flags[layer] != 0;
}

bool has_experts(const Config& config, int layer) {
  if (config.has("moe_layers")) {
    return std::ranges::count(config.get<std::vector<int>>("moe_layers"), layer) > 0;
  }
  return (layer + 1) % config.size("interleave_moe_layer_step", 1) == 0;
}

Attention llama4_attention(const Config& config, ModelBuilder& model) {
  const bool rotary = has_rope(config, model.layer());
  const bool usually = rotary && !config.is_null("attention_chunk_size");
  const bool chunked = model.layer_type(usually ? "chunked_attention" : "") == "chunked_attention";
  const bool normalized = rotary && config.get<bool>("use_qk_norm", true);
  Attention block =
      model.attention({.biased = config.get<bool>("attention_bias", false),
                       .segment = chunked ? config.size("attention_chunk_size", 8192) : 0,
                       .head_norm = normalized ? HeadNorm::weightless : HeadNorm::none,
                       .rotary = rotary});
  if (!rotary && has_temperature(config)) {
    block.temperature = static_cast<float>(config.get<double>("attn_scale", 0.1));
    block.temperature_period = config.size("floor_scale", 8192);
  }
  return block;
}

}  // namespace

ModelDescription describe_llama4(const ModelSource& source) {
  const Config& config = source.config;
  ModelBuilder model(source, {.prefix = "language_model.",
                              .rope = {.default_theta = 500000, .adjacent_pairs = true}});
  const RouterOptions router{.module = "feed_forward.router", .rule = RouterRule::sigmoid_on_input};
  const MlpOptions experts{
      .module = "feed_forward.experts",
      .width = config.size("intermediate_size"),
      .original = fused_stacks("feed_forward.experts.gate_up_proj",
                               "feed_forward.experts.down_proj", /*transposed=*/true)};
  const SharedOptions shared{{.module = "feed_forward.shared_expert", .width = experts.width}};
  const MlpOptions dense{.module = "feed_forward",
                         .width = config.size("intermediate_size_mlp", 16384)};
  while (model.needs_layer()) {
    model.add_layer(llama4_attention(config, model),
                    has_experts(config, model.layer())
                        ? Operation(model.routed_experts(router, experts, shared))
                        : model.dense_mlp(dense));
  }
  source.weights.skip("vision_model");
  source.weights.skip("multi_modal_projector");
  return std::move(model).finish();
}

}  // namespace moerun
