#include "model/families/families.h"

namespace moerun {

ModelDescription describe_mixtral(const ModelSource& source) {
  const Config& config = source.config;
  ModelBuilder model(source, {.rope = {.default_theta = 1e6}});
  const AttentionOptions attention{.window = config.size("sliding_window", 0)};
  const RouterOptions router{.module = "block_sparse_moe.gate"};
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
