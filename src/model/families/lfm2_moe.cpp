#include "model/families/families.h"

namespace moerun {

ModelDescription describe_lfm2_moe(const ModelSource& source) {
  const Config& config = source.config;
  config.allow_only("norm_topk_prob", true);
  ModelBuilder model(source, {.rope = {.default_theta = 1e6},
                              .tied_by_default = config.get<bool>("tie_embedding", true),
                              .norms = {.mixer = "operator_norm",
                                        .feed_forward = "ffn_norm",
                                        .last = "embedding_norm",
                                        .epsilon_key = "norm_eps"}});
  if (!config.has("layer_types")) {
    config.reject("layer_types", "it is needed");
  }
  const AttentionOptions attention{
      .head_norm = HeadNorm::weighted, .norm_name = "layernorm", .output = "out_proj"};
  const bool biased_choice = config.get<bool>("use_expert_bias", true);
  const RouterOptions router{.module = "feed_forward.gate",
                             .rule = RouterRule::sigmoid_of_chosen,
                             .selection_bias = biased_choice ? "feed_forward.expert_bias" : "",
                             .weight_scale = config.positive("routed_scaling_factor", 1)};
  const MlpOptions experts{.module = "feed_forward.switch_mlp",
                           .width = config.size("moe_intermediate_size"),
                           .original = module_per_expert("feed_forward.experts", "w1", "w3", "w2")};
  const MlpOptions dense{
      .module = "feed_forward",
      .width = config.size("intermediate_size"),
      .original = {OtherModule{"feed_forward.w1"}, OtherModule{"feed_forward.w3"},
                   OtherModule{"feed_forward.w2"}}};
  const auto dense_layers = config.get<int>("num_dense_layers");
  while (model.needs_layer()) {
    model.add_layer(model.layer_type("conv") == "conv" ? Operation(model.short_convolution())
                                                       : model.attention(attention),
                    model.layer() < dense_layers ? Operation(model.dense_mlp(dense))
                                                 : model.routed_experts(router, experts));
  }
  return std::move(model).finish();
}

}  // namespace moerun
