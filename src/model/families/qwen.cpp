// The Qwens whose every layer has attention.
#include "model/families/qwen.h"

#include <algorithm>

#include "model/families/families.h"

namespace moerun {
namespace {

bool is_dense_layer(const Config& config, int layer) {
  const auto listed = config.get<std::vector<int>>("mlp_only_layers", std::vector<int>{});
  return (layer + 1) % config.size("decoder_sparse_step", 1) != 0 ||
         std::ranges::count(listed, layer) > 0;
}

AttentionOptions qwen3_attention(const Config& config) {
  return {.biased = config.get<bool>("attention_bias", false), .head_norm = HeadNorm::weighted};
}

ModelDescription describe_qwen(const ModelSource& source, const AttentionOptions& attention,
                               const std::optional<QwenExperts>& experts = std::nullopt,
                               const TrunkOptions& trunk = {}) {
  source.config.allow_only("use_sliding_window", false);
  ModelBuilder model(source, trunk);
  while (model.needs_layer()) {
    model.add_layer(model.attention(attention), qwen_feed_forward(source.config, model, experts));
  }
  return std::move(model).finish();
}

}  // namespace

Operation qwen_feed_forward(const Config& config, ModelBuilder& model,
                            const std::optional<QwenExperts>& experts) {
  if (!experts || (experts->has_dense_layers && is_dense_layer(config, model.layer()))) {
    return model.dense_mlp({.module = "mlp", .width = config.size("intermediate_size")});
  }
  const RouterOptions router{
      .module = "mlp.gate",
      .rule = experts->normalized ? RouterRule::softmax_of_chosen : RouterRule::softmax_of_all};
  const MlpOptions routed{
      .module = "mlp.switch_mlp",
      .width = config.size("moe_intermediate_size"),
      .original = module_per_expert("mlp.experts", "gate_proj", "up_proj", "down_proj")};
  if (!experts->has_shared) {
    return model.routed_experts(router, routed);
  }
  const int width = config.size("shared_expert_intermediate_size");
  return model.routed_experts(
      router, routed,
      SharedOptions{{.module = "mlp.shared_expert", .width = width}, "mlp.shared_expert_gate"});
}

void skip_qwen_extras(WeightSource& weights) {
  for (const char* unused : {"model.visual", "vision_tower", "mtp"}) {
    weights.skip(unused);
  }
}

ModelDescription describe_qwen2(const ModelSource& source) {
  return describe_qwen(source, {.biased = true, .output_biased = false});
}

ModelDescription describe_qwen3(const ModelSource& source) {
  return describe_qwen(source, qwen3_attention(source.config));
}

ModelDescription describe_qwen3_moe(const ModelSource& source) {
  const bool normalized = source.config.get<bool>("norm_topk_prob", false);
  return describe_qwen(source, qwen3_attention(source.config),
                       QwenExperts{.has_dense_layers = true, .normalized = normalized});
}

// Its RoPE has three axes, which agree on text.
ModelDescription describe_qwen3_vl_moe(const ModelSource& source) {
  source.config.allow_only("norm_topk_prob", true);
  skip_qwen_extras(source.weights);
  return describe_qwen(source, qwen3_attention(source.config),
                       QwenExperts{.has_dense_layers = true},
                       {.prefix = "language_model.", .rope = {.default_theta = 500000}});
}

}  // namespace moerun
