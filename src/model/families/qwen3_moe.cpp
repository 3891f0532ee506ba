#include <algorithm>

#include "model/families/families.h"

namespace moerun {

ModelDescription describe_qwen3_moe(const ModelSource& source) {
  const Config& config = source.config;
  config.allow_only("use_sliding_window", false);
  ModelBuilder model(source);
  const AttentionOptions attention{.biased = config.get<bool>("attention_bias", false),
                                   .head_norm = HeadNorm::weighted};
  const RouterOptions router{.module = "mlp.gate",
                             .rule = config.get<bool>("norm_topk_prob", false)
                                         ? RouterRule::softmax_of_chosen
                                         : RouterRule::softmax_of_all};
  const MlpOptions experts{
      .module = "mlp.switch_mlp",
      .width = config.size("moe_intermediate_size"),
      .original = module_per_expert("mlp.experts", "gate_proj", "up_proj", "down_proj")};
  const auto dense_layers = config.get<std::vector<int>>("mlp_only_layers", std::vector<int>{});
  const int sparse_step = config.size("decoder_sparse_step", 1);
  while (model.needs_layer()) {
    const int layer = model.layer();
    if ((layer + 1) % sparse_step != 0 || std::ranges::count(dense_layers, layer) > 0) {
      const MlpOptions dense{.module = "mlp", .width = config.size("intermediate_size")};
      model.add_layer(model.attention(attention), model.dense_mlp(dense));
    } else {
      model.add_layer(model.attention(attention), model.routed_experts(router, experts));
    }
  }
  return std::move(model).finish();
}

}  // namespace moerun
