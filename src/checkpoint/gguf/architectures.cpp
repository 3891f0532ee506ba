#include "checkpoint/gguf/architectures.h"

#include <array>
#include <cmath>

#include "base/fail.h"
#include "checkpoint/gguf/config_writer.h"

namespace moerun::gguf {
namespace {

// The width of the parts of `ssm.inner_size`, one for each head.
int recurrent_head_size(const ConfigWriter& config) {
  return config.needed_size("ssm.inner_size") / config.needed_size("ssm.time_step_rank");
}

void write_llama(ConfigWriter& config) {
  if (config.size("expert_count") > 0) {
    config["model_type"] = "mixtral";
  }
  config["mlp_bias"] = config.has("ffn_up.bias");
}

void write_qwen3_moe(ConfigWriter& config) {
  config["norm_topk_prob"] = config.flag("expert_weights_norm", true);
  config["mlp_only_layers"] = config.layers_with("ffn_gate_inp.weight", false);
}

void write_qwen3_5(ConfigWriter& config) {
  config.mark_layers("ssm_out.weight", "linear_attention");
  config.copy_size("shared_expert_intermediate_size", "expert_shared_feed_forward_length");
  config["linear_conv_kernel_dim"] = config.needed_size("ssm.conv_kernel");
  config["linear_key_head_dim"] = config.needed_size("ssm.state_size");
  config["linear_num_key_heads"] = config.needed_size("ssm.group_count");
  config["linear_num_value_heads"] = config.needed_size("ssm.time_step_rank");
  config["linear_value_head_dim"] = recurrent_head_size(config);
}

// A Granite 4 without Mamba layers is written as `granite` or `granitemoe`, so all three are read
// alike.
void write_granite(ConfigWriter& config) {
  config["attention_multiplier"] = 1 / std::sqrt(config.head_size());
  config.copy_real("attention_multiplier", "attention.scale");
  config.copy_real("embedding_multiplier", "embedding_scale");
  config.copy_real("residual_multiplier", "residual_scale");
  config.copy_real("logits_scaling", "logit_scale");
  config["position_embedding_type"] = config.flag("rope.scaling.finetuned", true) ? "rope" : "nope";
  config.mark_layers("ssm_out.weight", "mamba");
  if (config.size("expert_count") == 0) {
    config.copy_size("shared_intermediate_size", "feed_forward_length");
  } else if (!config.has("ffn_up_shexp.weight")) {
    config["model_type"] = "granitemoe";
  }
  config.copy_size("shared_intermediate_size", "expert_shared_feed_forward_length");
  if (config.has("ssm_out.weight")) {
    config["mamba_d_conv"] = config.needed_size("ssm.conv_kernel");
    config["mamba_d_state"] = config.needed_size("ssm.state_size");
    config["mamba_n_groups"] = config.needed_size("ssm.group_count");
    config["mamba_n_heads"] = config.needed_size("ssm.time_step_rank");
    config["mamba_d_head"] = recurrent_head_size(config);
    config["mamba_conv_bias"] = config.has("ssm_conv1d.bias");
    config["mamba_proj_bias"] = config.has("ssm_in.bias");
  }
}

void write_gpt_oss(ConfigWriter& config) {
  config.copy_size("intermediate_size", "expert_feed_forward_length");
  config.write_rope_scaling("yarn", /*usually_truncates=*/false);
}

void write_lfm2_moe(ConfigWriter& config) {
  config.mark_layers("shortconv.conv.weight", "conv");
  config.copy_real("norm_eps", "attention.layer_norm_rms_epsilon");
  config.copy_real("routed_scaling_factor", "expert_weights_scale");
  config["conv_L_cache"] = config.needed_size("shortconv.l_cache");
  config["conv_bias"] = config.has("shortconv.conv.bias");
  config["num_dense_layers"] = config.size("leading_dense_block_count");
  config["use_expert_bias"] = config.has("exp_probs_b.bias");
}

void write_phimoe(ConfigWriter& config) {
  config["lm_head_bias"] = config.file().tensors.contains("output.bias");
  // The converter writes Phi-3's formula for the amplitude, where Phi-3.5-MoE has its own value.
  constexpr double kAmplitude = 1.243163121016122;
  if (config.config().contains("rope_scaling") && config.layers() == 32 &&
      config.size("expert_count") == 16 && config.size("feed_forward_length") == 6400) {
    config["rope_scaling"]["short_mscale"] = config["rope_scaling"]["long_mscale"] = kAmplitude;
  }
}

void write_llama4(ConfigWriter& config) {
  config.copy_size("intermediate_size_mlp", "feed_forward_length");
  config.copy_size("intermediate_size", "expert_feed_forward_length");
  config["moe_layers"] = config.layers_with("ffn_gate_inp.weight");
  config["use_qk_norm"] = config.size("expert_count") != 128;  // Maverick has no such norm.
  config["sliding_window"] = nullptr;
  if (config.numbers("attention.sliding_window") == std::vector{0.0}) {
    config["attention_chunk_size"] = nullptr;
    config["no_rope_layers"] = std::vector(config.layers(), 1);
  }
  if (const std::vector<double> turns = config.numbers("attention.rope_pattern"); !turns.empty()) {
    config["no_rope_layers"] = turns;
  }
}

// What the converter did to the order of some rows.
enum class Reordering : std::uint8_t { none, rope_pairs, value_heads };

struct Architecture {
  std::string_view name;
  std::string_view model_type;
  void (*write)(ConfigWriter&) = nullptr;  // What ConfigWriter does not write for all.
  Reordering reordering = Reordering::none;
};

constexpr std::array kArchitectures = {
    Architecture{"gpt-oss", "gpt_oss", write_gpt_oss},
    Architecture{"gptoss", "gpt_oss", write_gpt_oss},  // Ollama's.
    Architecture{"granite", "granitemoehybrid", write_granite, Reordering::rope_pairs},
    Architecture{"granitehybrid", "granitemoehybrid", write_granite, Reordering::rope_pairs},
    Architecture{"granitemoe", "granitemoehybrid", write_granite, Reordering::rope_pairs},
    Architecture{"lfm2moe", "lfm2_moe", write_lfm2_moe},
    Architecture{"llama", "llama", write_llama, Reordering::rope_pairs},
    Architecture{"llama4", "llama4", write_llama4},
    Architecture{"phimoe", "phimoe", write_phimoe},
    Architecture{"qwen2", "qwen2"},
    Architecture{"qwen3", "qwen3"},
    Architecture{"qwen35moe", "qwen3_5_moe", write_qwen3_5, Reordering::value_heads},
    Architecture{"qwen3moe", "qwen3_moe", write_qwen3_moe},
};

const Architecture& find_architecture(const File& file) {
  const std::string name = file.architecture();
  std::string known;
  for (const Architecture& architecture : kArchitectures) {
    if (architecture.name == name) {
      return architecture;
    }
    known += fmt::format("{}{}", known.empty() ? "" : ", ", architecture.name);
  }
  file.keys().reject("general.architecture", "the supported architectures are " + known);
}

}  // namespace

Translation translate(const File& file) {
  const Architecture& architecture = find_architecture(file);
  ConfigWriter config(file);
  config["model_type"] = architecture.model_type;
  config.write_rope_scaling("linear", /*usually_truncates=*/true);
  if (architecture.write != nullptr) {
    architecture.write(config);
  }
  return {.config = Config(config.config(), file.name() + ", read as a config"),
          .layers = config.layers(),
          .blocks = config.size("block_count"),
          .paired_head_size =
              architecture.reordering == Reordering::rope_pairs ? config.head_size() : 0,
          .cycles_key_heads = architecture.reordering == Reordering::value_heads &&
                              config.flag("ssm.v_head_reordered", true)};  // Ollama's key.
}

}  // namespace moerun::gguf
