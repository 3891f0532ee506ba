#include <algorithm>

#include "model/families/families.h"

namespace moerun {

ModelDescription describe_minimax_m2(const ModelSource& source) {
  const Config& config = source.config;
  config.allow_only("use_qk_norm", true);
  config.allow_only<std::string>("qk_norm_type", "per_layer");
  config.allow_only("use_routing_bias", true);
  config.allow_only<std::string>("scoring_func", "sigmoid");
  config.allow_only("shared_intermediate_size", 0);
  const auto kinds = config.get<std::vector<int>>("attn_type_list", std::vector<int>{});
  if (std::ranges::count(kinds, 1) != std::ssize(kinds)) {
    config.reject("attn_type_list", "only 1, which is full attention, is supported");
  }
  const int head_size = config.size("head_dim");
  const int turned = config.size("rotary_dim", head_size);
  if (turned % 2 != 0 || turned > head_size) {
    config.reject("rotary_dim", "it must be even, and at most head_dim");
  }
  // The share's product is rounded down.
  ModelBuilder model(source,
                     {.rope = {.default_theta = 5e6, .default_share = (turned + 0.5) / head_size}});
  model.refuse_window();
  const RouterOptions router{.module = "block_sparse_moe.gate",
                             .rule = RouterRule::sigmoid_of_chosen,
                             .selection_bias = "block_sparse_moe.e_score_correction_bias",
                             .sum_epsilon = 1e-20};
  const MlpOptions experts{
      .module = "block_sparse_moe.switch_mlp",
      .width = config.size("intermediate_size"),
      .original = module_per_expert("block_sparse_moe.experts", "w1", "w3", "w2")};
  while (model.needs_layer()) {
    model.add_layer(model.attention({.head_norm = HeadNorm::over_all_heads}),
                    model.routed_experts(router, experts));
  }
  model.skip_drafting_layers(config.get<int>("num_mtp_modules", 0));
  ModelDescription described = std::move(model).finish();
  described.why_no_draft_head = "MiniMax has published no weights for the one in its config";
  return described;
}

}  // namespace moerun
