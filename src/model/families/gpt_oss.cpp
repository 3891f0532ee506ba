#include "model/families/families.h"

namespace moerun {

ModelDescription describe_gpt_oss(const ModelSource& source) {
  const Config& config = source.config;
  ModelBuilder model(source, {.rope = {.default_theta = 150000}});
  const RouterOptions router{.module = "mlp.router", .biased = true};
  const auto stack = [](const char* tensor, RowShare share) {
    return FusedStack{.tensor = tensor, .share = share, .transposed = true};
  };
  const MlpOptions experts{
      .module = "mlp.experts",
      .width = config.size("intermediate_size"),
      .biased = true,
      .activation = {.sharpness = static_cast<float>(config.positive("swiglu_alpha", 1.702)),
                     .limit = static_cast<float>(config.positive("swiglu_limit", 7)),
                     .up_offset = 1},
      .original = {stack("mlp.experts.gate_up_proj", RowShare::even),
                   stack("mlp.experts.gate_up_proj", RowShare::odd),
                   stack("mlp.experts.down_proj", RowShare::all)}};
  while (model.needs_layer()) {
    const char* const usual_type = model.layer() % 2 == 0 ? "sliding_attention" : "full_attention";
    const bool slides = model.layer_type(usual_type) == "sliding_attention";
    const AttentionOptions attention{.biased = config.get<bool>("attention_bias", true),
                                     .window = slides ? config.size("sliding_window") : 0,
                                     .sinks = true};
    model.add_layer(model.attention(attention), model.routed_experts(router, experts));
  }
  return std::move(model).finish();
}

}  // namespace moerun
