#include <array>

#include "base/fail.h"
#include "model/families/families.h"

namespace moerun {
namespace {

constexpr Activation kReluSquared{.curve = Curve::relu_squared};

// Older configs have a letter for each layer.
std::vector<std::string> read_layer_types(const Config& config, std::string_view list,
                                          std::string_view pattern) {
  std::vector<std::string> types;
  if (config.has(list) || !config.has(pattern)) {
    types = config.get<std::vector<std::string>>(list);
  } else {
    constexpr std::array kNames{"mamba", "attention", "moe", "mlp"};
    for (const char letter : config.get<std::string>(pattern)) {
      const std::size_t kind = std::string_view("M*E-").find(letter);
      if (kind >= kNames.size()) {
        config.reject(pattern, "its letters must be M, *, E and -");
      }
      types.emplace_back(kNames.at(kind));
    }
  }
  if (types.empty()) {
    config.reject(config.has(list) ? list : pattern, "there must be a layer");
  }
  return types;
}

RoutedExperts nemotron_experts(const Config& config, ModelBuilder& model) {
  config.allow_only("n_shared_experts", 1);
  const bool biased = config.get<bool>("mlp_bias", false);
  const auto stack = [](const std::string& name) {
    return ModulePerExpert{"mixer.experts", name, {"mixer.experts." + name}};
  };
  const MlpOptions experts{.module = "mixer.switch_mlp",
                           .width = config.size("moe_intermediate_size"),
                           .activation = kReluSquared,
                           .original = {.up = stack("up_proj"), .down = stack("down_proj")},
                           .gated = false,
                           .up = "fc1",
                           .down = "fc2"};
  const int shared_width = config.size("moe_shared_expert_intermediate_size");
  const SharedOptions shared{{.module = "mixer.shared_experts",
                              .width = shared_width,
                              .biased = biased,
                              .activation = kReluSquared,
                              .gated = false}};
  const LatentOptions latent{"mixer.fc1_latent_proj", "mixer.fc2_latent_proj",
                             config.size("moe_latent_size", 0), biased};
  return model.routed_experts(biased_sigmoid_router(config, "mixer.gate"), experts, shared,
                              latent.width > 0 ? std::optional(latent) : std::nullopt);
}

Operation nemotron_operation(const Config& config, ModelBuilder& model) {
  const std::string type = model.layer_type("");
  if (type == "mamba" || type == "linear_attention") {
    return model.mamba2({.module = "mixer",
                         .heads = "mamba_num_heads",
                         .head_size = "mamba_head_dim",
                         .state_size = "ssm_state_size",
                         .groups = config.spelling("mamba_n_groups", "n_groups"),
                         .default_groups = 8,
                         .convolution_width = config.spelling("mamba_d_conv", "conv_kernel"),
                         .convolution_bias = config.spelling("mamba_conv_bias", "use_conv_bias"),
                         .bias = "use_bias"});
  }
  if (type == "moe") {
    return nemotron_experts(config, model);
  }
  if (type == "mlp") {
    return model.dense_mlp({.module = "mixer",
                            .width = config.size("intermediate_size"),
                            .biased = config.get<bool>("mlp_bias", false),
                            .activation = kReluSquared,
                            .gated = false});
  }
  return model.attention({.module = "mixer", .rotary = false});
}

DraftHeadOptions draft_head_options(const Config& config) {
  constexpr std::string_view kList = "mtp_layers_block_type";
  constexpr std::string_view kPattern = "mtp_hybrid_override_pattern";
  DraftHeadOptions head;
  head.is_configured = config.get<int>("num_nextn_predict_layers", 0) > 0;
  head.layers = "mtp.layers.";
  head.layer_types = {"attention", "moe"};
  if (head.is_configured && (config.has(kList) || config.has(kPattern))) {
    head.layer_types = read_layer_types(config, kList, kPattern);
  }
  head.join = "mtp.layers.0.eh_proj";
  head.embedding_norm = "mtp.layers.0.enorm";
  head.hidden_norm = "mtp.layers.0.hnorm";
  head.norm = fmt::format("mtp.layers.{}.final_layernorm", head.layer_types.size() - 1);
  return head;
}

}  // namespace

ModelDescription describe_nemotron_h(const ModelSource& source) {
  const Config& config = source.config;
  config.allow_only<std::string>("mlp_hidden_act", "relu2");
  config.allow_only("attention_bias", false);
  const std::vector<std::string> types = read_layer_types(
      config, config.spelling("layers_block_type", "layer_types"), "hybrid_override_pattern");
  ModelBuilder model(source, {.body = "backbone.",
                              .embedding = "embeddings",
                              .silu_key = "mamba_hidden_act",
                              .rope = {.default_share = 1},
                              .layer_types = types,
                              .norms = {.last = "norm_f", .epsilon_key = "layer_norm_epsilon"}});
  model.refuse_window();
  const auto add_layer = [&] {
    Block block;
    block.branches.push_back(model.branch("norm", nemotron_operation(config, model)));
    model.add_layer({block});
  };
  while (model.needs_layer()) {
    add_layer();
  }
  if (source.draft_head != DraftHeadSearch::none) {
    model.add_draft_head(draft_head_options(config), add_layer);
  }
  source.weights.skip("mtp");
  return std::move(model).finish();
}

}  // namespace moerun
