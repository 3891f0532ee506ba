#include "model/families/families.h"

namespace moerun {
namespace {

TrunkOptions granite_trunk(const Config& config) {
  return {.embedding_scale = config.positive("embedding_multiplier", 1),
          .residual_scale = config.positive("residual_multiplier", 1),
          .logit_scale = 1 / config.positive("logits_scaling", 1)};
}

AttentionOptions granite_attention(const Config& config, bool rotary) {
  return {.biased = config.get<bool>("attention_bias", false),
          .scale = config.positive("attention_multiplier", 1),
          .rotary = rotary};
}

RoutedExperts granite_experts(const Config& config, ModelBuilder& model, int shared_width) {
  const MlpOptions experts{.module = "block_sparse_moe.switch_mlp",
                           .width = config.size("intermediate_size"),
                           .original = fused_stacks("block_sparse_moe.input_linear.weight",
                                                    "block_sparse_moe.output_linear.weight")};
  const SharedOptions shared{{.module = "shared_mlp", .width = shared_width, .fused = true}};
  return model.routed_experts({.module = "block_sparse_moe.router.layer"}, experts,
                              shared_width > 0 ? std::optional(shared) : std::nullopt);
}

}  // namespace

ModelDescription describe_granite(const ModelSource& source) {
  const Config& config = source.config;
  ModelBuilder model(source, granite_trunk(config));
  model.refuse_window();
  config.allow_only<std::string>("position_embedding_type", "rope");
  const MlpOptions mlp{.module = "mlp",
                       .width = config.size("intermediate_size"),
                       .biased = config.get<bool>("mlp_bias", false)};
  while (model.needs_layer()) {
    model.add_layer(model.attention(granite_attention(config, true)), model.dense_mlp(mlp));
  }
  return std::move(model).finish();
}

ModelDescription describe_granitemoe(const ModelSource& source) {
  const Config& config = source.config;
  ModelBuilder model(source, granite_trunk(config));
  model.refuse_window();
  config.allow_only<std::string>("position_embedding_type", "rope");
  while (model.needs_layer()) {
    model.add_layer(model.attention(granite_attention(config, true)),
                    granite_experts(config, model, 0));
  }
  return std::move(model).finish();
}

// Without experts, the shared one is the whole feed-forward.
ModelDescription describe_granitemoehybrid(const ModelSource& source) {
  const Config& config = source.config;
  ModelBuilder model(source, granite_trunk(config));
  model.refuse_window();
  config.allow_only<std::string>("normalization_function", "rmsnorm");
  config.allow_only("mamba_n_groups", 1);  // With more, its implementations norm differently.
  const auto positions = config.get<std::string>("position_embedding_type", "nope");
  if (positions != "rope" && positions != "nope") {
    config.reject("position_embedding_type", "it must be rope or nope");
  }
  const AttentionOptions attention = granite_attention(config, positions == "rope");
  const int shared_width = config.size("shared_intermediate_size");
  const OtherModule gate_and_up{std::string(kGraniteLayout.gate_and_up)};
  const MlpOptions dense{
      .module = "mlp",
      .width = shared_width,
      .original = {gate_and_up, gate_and_up, OtherModule{"shared_mlp.output_linear"}}};
  const bool routed = config.get<int>("num_local_experts") != 0;
  while (model.needs_layer()) {
    const std::string type = model.layer_type("mamba");
    const bool recurrent = type == "mamba" || type == "linear_attention";
    model.add_layer(
        recurrent ? Operation(model.mamba2()) : model.attention(attention),
        routed ? Operation(granite_experts(config, model, shared_width)) : model.dense_mlp(dense));
  }
  return std::move(model).finish();
}

}  // namespace moerun
