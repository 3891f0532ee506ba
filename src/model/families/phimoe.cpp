#include "model/families/families.h"

namespace moerun {

ModelDescription describe_phimoe(const ModelSource& source) {
  const Config& config = source.config;
  config.allow_only("num_experts_per_tok", 2);  // The makers' sparsemixer always takes two rounds.
  ModelBuilder model(source, {.rope = {.default_theta = 1e6},
                              .head_biased = config.get<bool>("lm_head_bias", false),
                              .norms = {.layer_norm = true}});
  const int window = config.size("sliding_window", 0);
  const AttentionOptions attention{
      .biased = config.get<bool>("attention_bias", false),
      .window = window < config.size("max_position_embeddings") ? window : 0};
  const RouterOptions router{.module = "block_sparse_moe.gate",
                             .rule = RouterRule::sparsemixer,
                             .jitter = config.get<double>("router_jitter_noise", 0.01)};
  if (router.jitter < 0) {
    config.reject("router_jitter_noise", "it must not be negative");
  }
  const MlpOptions experts{
      .module = "block_sparse_moe.switch_mlp",
      .width = config.size("intermediate_size"),
      .original = module_per_expert("block_sparse_moe.experts", "w1", "w3", "w2")};
  while (model.needs_layer()) {
    model.add_layer(model.attention(attention), model.routed_experts(router, experts));
  }
  return std::move(model).finish();
}

}  // namespace moerun
