#include "checkpoint/gguf/architectures.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "base/fail.h"
#include "checkpoint/gguf/block_matrix.h"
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

void write_qwen3_next(ConfigWriter& config) {
  write_qwen3_5(config);
  write_qwen3_moe(config);
}

void write_ngrams(ConfigWriter& config) {
  const std::vector<int> layers = config.layers_with("ple_key.weight");
  const auto table = config.file().tensors.find("per_layer_token_embd.weight");
  if (layers.size() != 1 || table == config.file().tensors.end()) {
    config.reject("ple.layers", "n-grams need one layer, and the tensor per_layer_token_embd");
  }
  const TensorShape& shape = table->second.shape;
  const std::int64_t longest = config.needed_size("ple.ngram_size");
  const int each = config.needed_size("ple.heads_per_ngram");
  config["ple_layer_ids"] = std::vector{layers[0] + 1};
  config["ngram_size"] = longest;
  config["heads_per_ngram"] = each;
  config["ple_embed_dim"] = static_cast<double>((longest - 1) * each) * shape.back();
  config["ple_conv_kernel_size"] = config.needed_size("ple.conv_kernel");
  config["eos_token_id"] = config.size("ple.eos_token_id");
  config["make_ngram_vocab_size_divisible_by"] = std::gcd(shape.front(), Config::kMaxSize);
}

void write_qwen4(ConfigWriter& config) {
  write_qwen3_5(config);
  config["norm_topk_prob"] = config.flag("expert_weights_norm", true);
  config["output_gate_type"] = "sigmoid";
  config["hc_count"] = config.needed_size("hyper_connection.count");
  config["hc_lowrank"] = config.needed_size("hyper_connection.low_rank");
  config["indexer_n_heads"] = config.needed_size("attention.indexer.head_count");
  config["indexer_head_dim"] = config.needed_size("attention.indexer.key_length");
  config["indexer_budget"] = config.needed_size("attention.indexer.top_k");
  // The converter writes zeros where transformers has renamed the sparse layers' type.
  constexpr int kFlashNextRatio = 4;
  config["indexer_compress_ratio"] = kFlashNextRatio;
  config.copy_size("indexer_compress_ratio", "attention.compress_ratios");
  if (config.has("ple_key.weight")) {
    write_ngrams(config);
  }
}

void write_sigmoid_router(ConfigWriter& config) {
  constexpr int kSigmoid = 2;
  if (const int rule = config.size("expert_gating_func"); rule != 0 && rule != kSigmoid) {
    config.reject("expert_gating_func", "only 2, a sigmoid, is supported here");
  }
  config.copy_size("n_group", "expert_group_count");
  config.copy_size("n_shared_experts", "expert_shared_count");
  config.copy_real("routed_scaling_factor", "expert_weights_scale");
  config["norm_topk_prob"] = config.flag("expert_weights_norm", true);
}

void write_glm4_moe(ConfigWriter& config) {
  write_sigmoid_router(config);
  config["first_k_dense_replace"] = config.size("leading_dense_block_count");
  config["use_qk_norm"] = config.has("attn_q_norm.weight");
}

void write_minimax_m2(ConfigWriter& config) {
  write_sigmoid_router(config);
  config.copy_size("intermediate_size", "expert_feed_forward_length");
}

void write_mamba(ConfigWriter& config, const char* heads, const char* head_size,
                 const char* state_size, const char* bias) {
  if (config.has("ssm_out.weight")) {
    config["mamba_d_conv"] = config.needed_size("ssm.conv_kernel");
    config[state_size] = config.needed_size("ssm.state_size");
    config["mamba_n_groups"] = config.needed_size("ssm.group_count");
    config[heads] = config.needed_size("ssm.time_step_rank");
    config[head_size] = recurrent_head_size(config);
    config["mamba_conv_bias"] = config.has("ssm_conv1d.bias");
    config[bias] = config.has("ssm_in.bias");
  }
}

void write_nemotron_h(ConfigWriter& config) {
  config.mark_layers("ssm_out.weight", "mamba");
  for (const auto& [tensor, kind] :
       {std::pair("ffn_up.weight", "mlp"), {"ffn_gate_inp.weight", "moe"}}) {
    for (const int layer : config.layers_with(tensor)) {
      config["layer_types"][layer] = kind;
    }
  }
  write_sigmoid_router(config);
  write_mamba(config, "mamba_num_heads", "mamba_head_dim", "ssm_state_size", "use_bias");
  config.copy_real("layer_norm_epsilon", "attention.layer_norm_rms_epsilon");
  config.copy_size("moe_shared_expert_intermediate_size", "expert_shared_feed_forward_length");
  config.copy_size("moe_latent_size", "moe_latent_size");
  config["mlp_bias"] = config.has("ffn_up.bias") || config.has("ffn_up_shexp.bias");
}

// The full layers' factors are 1 for the pairs that turn, and then so large that the rest do not.
double gemma4_turning_share(const ConfigWriter& config) {
  constexpr float kHuge = 1e20F;
  const auto tensor = config.file().tensors.find("rope_freqs.weight");
  if (tensor == config.file().tensors.end()) {
    fail("{} has no tensor rope_freqs.weight, which Gemma 4 needs", config.file().name());
  }
  const std::vector<float> factors = values_of(tensor->second);
  const auto still = std::ranges::find_if(factors, [](float factor) { return factor != 1; });
  if (std::ssize(factors) != config.head_size() / 2 ||
      !std::all_of(still, factors.end(), [](float factor) { return factor > kHuge; })) {
    fail("{}: tensor rope_freqs.weight is not of proportional RoPE", config.file().name());
  }
  const auto turning = static_cast<double>(still - factors.begin());
  return std::min(1.0, (turning + 0.5) / static_cast<double>(factors.size()));
}

void write_gemma4(ConfigWriter& config) {
  config["hidden_size_per_layer_input"] = config.size("embedding_length_per_layer_input");
  config["num_kv_shared_layers"] = config.size("attention.shared_kv_layers");
  const std::vector<double> slides = config.numbers("attention.sliding_window_pattern");
  const std::vector<double> kv_heads = config.numbers("attention.head_count_kv");
  if (std::ssize(slides) < config.layers()) {
    config.reject("attention.sliding_window_pattern", "it needs an entry for each layer");
  }
  if (kv_heads.size() != 1 && std::ssize(kv_heads) < config.layers()) {
    config.reject("attention.head_count_kv", "it needs an entry for each layer");
  }
  config["head_dim"] = config.needed_size("attention.key_length_swa");
  for (int layer = 0; layer < config.layers(); ++layer) {
    const bool is_full = slides[layer] == 0;
    config["layer_types"].push_back(is_full ? "full_attention" : "sliding_attention");
    Json& own = config["per_layer_config"][std::to_string(layer)];
    own["num_key_value_heads"] = kv_heads[kv_heads.size() == 1 ? 0 : layer];
    if (is_full) {
      own["head_dim"] = config.head_size();
    }
  }
  config["attention_k_eq_v"] =
      config.layers_with("attn_v.weight").size() < config.layers_with("attn_k.weight").size();
  const double sliding_theta = config.real("rope.freq_base_swa");
  const Json full{{"rope_type", "proportional"},
                  {"rope_theta", config.real("rope.freq_base")},
                  {"partial_rotary_factor", gemma4_turning_share(config)}};
  config["rope_scaling"] = nullptr;
  config["rope_parameters"]["full_attention"] = full;
  config["rope_parameters"]["sliding_attention"]["rope_theta"] =
      sliding_theta > 0 ? sliding_theta : 1e4;
  config.copy_real("final_logit_softcapping", "final_logit_softcapping");
  config.copy_size("top_k_experts", "expert_used_count");
  config["enable_moe_block"] = config.has("ffn_gate_inp.weight");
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
    if (config.has("ffn_up.bias")) {  // Only the plain Granite can have these.
      config["model_type"] = "granite";
      config["mlp_bias"] = true;
    }
  } else if (!config.has("ffn_up_shexp.weight")) {
    config["model_type"] = "granitemoe";
  }
  config.copy_size("shared_intermediate_size", "expert_shared_feed_forward_length");
  write_mamba(config, "mamba_n_heads", "mamba_d_head", "mamba_d_state", "mamba_proj_bias");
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
    Architecture{"gemma4", "gemma4", write_gemma4},
    Architecture{"glm4moe", "glm4_moe", write_glm4_moe},
    Architecture{"gpt-oss", "gpt_oss", write_gpt_oss},
    Architecture{"gptoss", "gpt_oss", write_gpt_oss},  // Ollama's.
    Architecture{"granite", "granitemoehybrid", write_granite, Reordering::rope_pairs},
    Architecture{"granitehybrid", "granitemoehybrid", write_granite, Reordering::rope_pairs},
    Architecture{"granitemoe", "granitemoehybrid", write_granite, Reordering::rope_pairs},
    Architecture{"lfm2moe", "lfm2_moe", write_lfm2_moe},
    Architecture{"llama", "llama", write_llama, Reordering::rope_pairs},
    Architecture{"llama4", "llama4", write_llama4},
    Architecture{"minimax-m2", "minimax_m2", write_minimax_m2},
    Architecture{"nemotron_h", "nemotron_h", write_nemotron_h},
    Architecture{"nemotron_h_moe", "nemotron_h", write_nemotron_h},
    Architecture{"phimoe", "phimoe", write_phimoe},
    Architecture{"qwen2", "qwen2"},
    Architecture{"qwen3", "qwen3"},
    Architecture{"qwen35", "qwen3_5", write_qwen3_5, Reordering::value_heads},
    Architecture{"qwen35moe", "qwen3_5_moe", write_qwen3_5, Reordering::value_heads},
    Architecture{"qwen3moe", "qwen3_moe", write_qwen3_moe},
    Architecture{"qwen3next", "qwen3_next", write_qwen3_next},
    Architecture{"qwen3vlmoe", "qwen3_vl_moe", write_qwen3_moe},
    Architecture{"qwen4exp", "qwen4_exp", write_qwen4, Reordering::value_heads},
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
                              config.flag("ssm.v_head_reordered", true),  // Ollama's key.
          .splits_qkv_and_z = !config.has("ssm_in.weight")};
}

}  // namespace moerun::gguf
