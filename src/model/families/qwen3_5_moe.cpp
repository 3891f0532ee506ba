#include "model/families/families.h"

namespace moerun {

ModelDescription describe_qwen3_5_moe(const ModelSource& source) {
  const Config& config = source.config;
  config.allow_only("attn_output_gate", true);
  config.allow_only("norm_topk_prob", true);
  config.allow_only("mlp_only_layers", std::vector<int>{});
  ModelBuilder model(source, {.prefix = "language_model.", .rope = {.default_share = 0.25}});
  const AttentionOptions attention{.biased = config.get<bool>("attention_bias", false),
                                   .head_norm = HeadNorm::weighted,
                                   .gated = true};
  const MlpOptions experts{
      .module = "mlp.switch_mlp",
      .width = config.size("moe_intermediate_size"),
      .original = module_per_expert("mlp.experts", "gate_proj", "up_proj", "down_proj")};
  const SharedOptions shared{
      {.module = "mlp.shared_expert", .width = config.size("shared_expert_intermediate_size")},
      "mlp.shared_expert_gate"};
  const int interval = config.size("full_attention_interval", 4);
  while (model.needs_layer()) {
    const char* const usual_type =
        (model.layer() + 1) % interval == 0 ? "full_attention" : "linear_attention";
    const bool recurrent = model.layer_type(usual_type) == "linear_attention";
    model.add_layer(recurrent ? Operation(model.delta_rule()) : model.attention(attention),
                    model.routed_experts({.module = "mlp.gate"}, experts, shared));
  }
  for (const char* unused : {"model.visual", "vision_tower", "mtp", "language_model.mtp"}) {
    source.weights.skip(unused);
  }
  return std::move(model).finish();
}

}  // namespace moerun
