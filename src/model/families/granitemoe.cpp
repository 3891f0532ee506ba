#include "model/families/families.h"

namespace moerun {

ModelDescription describe_granitemoe(const Config& config, WeightSource& weights) {
  ModelBuilder model(config, weights,
                     {.embedding_scale = config.positive("embedding_multiplier", 1),
                      .residual_scale = config.positive("residual_multiplier", 1),
                      .logit_scale = 1 / config.positive("logits_scaling", 1)});
  model.refuse_window();
  config.allow_only<std::string>("position_embedding_type", "rope");
  const AttentionOptions attention{.biased = config.get<bool>("attention_bias", false),
                                   .scale = config.positive("attention_multiplier", 1)};
  const RouterOptions router{.module = "block_sparse_moe.router.layer"};
  const std::string gate_and_up = "block_sparse_moe.input_linear.weight";
  const MlpOptions experts{.module = "block_sparse_moe.switch_mlp",
                           .width = config.size("intermediate_size"),
                           .original = {FusedStack{gate_and_up, RowShare::first_half},
                                        FusedStack{gate_and_up, RowShare::second_half},
                                        FusedStack{"block_sparse_moe.output_linear.weight"}}};
  while (model.needs_layer()) {
    model.add_layer(model.attention(attention), model.routed_experts(router, experts));
  }
  return std::move(model).finish();
}

}  // namespace moerun
