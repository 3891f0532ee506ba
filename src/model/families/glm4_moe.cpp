#include "base/fail.h"
#include "model/families/families.h"

namespace moerun {

ModelDescription describe_glm4_moe(const ModelSource& source) {
  const Config& config = source.config;
  ModelBuilder model(source, {.rope = {.default_share = 0.5}});
  model.refuse_window();
  const bool normed = config.get<bool>("use_qk_norm", false);
  const AttentionOptions attention{.biased = config.get<bool>("attention_bias", false),
                                   .output_biased = false,
                                   .head_norm = normed ? HeadNorm::weighted : HeadNorm::none};
  const RouterOptions router = biased_sigmoid_router(config, "mlp.gate");
  const MlpOptions experts{
      .module = "mlp.switch_mlp",
      .width = config.size("moe_intermediate_size"),
      .original = module_per_expert("mlp.experts", "gate_proj", "up_proj", "down_proj")};
  const int shared_count = config.size("n_shared_experts", 1);
  if (shared_count > Config::kMaxSize / experts.width) {
    config.reject("n_shared_experts", fmt::format("{} times that is too large", experts.width));
  }
  const SharedOptions shared{
      {.module = "mlp.shared_experts", .width = shared_count * experts.width}};
  const MlpOptions dense{.module = "mlp", .width = config.size("intermediate_size")};
  const auto dense_layers = config.get<int>("first_k_dense_replace", 1);
  while (model.needs_layer()) {
    model.add_layer(model.attention(attention),
                    model.layer() < dense_layers ? Operation(model.dense_mlp(dense))
                                                 : model.routed_experts(router, experts, shared));
  }
  const std::string_view count_key = config.spelling("num_nextn_predict_layers", "num_mtp_layers");
  const std::string scope = fmt::format("model.layers.{}.", model.layer());
  DraftHeadOptions head;
  head.is_configured = config.get<int>(count_key, 0) > 0;
  head.layers = "model.layers.";
  head.first_layer = model.layer();
  head.join = scope + "eh_proj";
  head.embedding_norm = scope + "enorm";
  head.hidden_norm = scope + "hnorm";
  head.norm = scope + "shared_head.norm";
  head.blanks_first_token = true;
  model.add_draft_head(head, [&] {
    model.add_layer(model.attention(attention), model.routed_experts(router, experts, shared));
  });
  model.skip_drafting_layers(config.get<int>(count_key, 1));
  return std::move(model).finish();
}

}  // namespace moerun
