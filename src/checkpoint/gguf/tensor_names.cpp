#include "checkpoint/gguf/tensor_names.h"

#include <fmt/core.h>

#include <array>
#include <initializer_list>

namespace moerun::gguf {
namespace {

// A module may have several entries, for converters that differ.
struct Name {
  std::string_view ours;
  std::string_view theirs;
  bool is_joined = false;
  int from_end = 0;
};

constexpr std::array kTrunkNames = {
    Name{"embed_tokens", "token_embd"},
    Name{"lm_head", "output"},
    Name{"norm", "output_norm"},
    Name{"embedding_norm", "token_embd_norm"},
    Name{"embeddings", "token_embd"},
    Name{"norm_f", "output_norm"},
    Name{"hc_norm", "output_hc_norm"},
    Name{"input_mix_weight_down", "output_hc_down"},
    Name{"input_mix_weight_up", "output_hc_up"},
    Name{"ngram_embedding", "per_layer_token_embd"},
};

// Within a layer. Every feed-forward is called `mlp` here, whatever its family's name for it.
constexpr std::array kLayerNames = {
    Name{"input_layernorm", "attn_norm"},
    Name{"operator_norm", "attn_norm"},
    Name{"norm", "attn_norm"},
    Name{"post_attention_layernorm", "post_attention_norm"},
    Name{"post_attention_layernorm", "ffn_norm"},
    Name{"ffn_norm", "ffn_norm"},
    Name{"pre_feedforward_layernorm", "ffn_norm"},
    Name{"pre_feedforward_layernorm_2", "pre_ffw_norm_2"},
    Name{"post_feedforward_layernorm", "post_ffw_norm"},
    Name{"post_feedforward_layernorm_1", "post_ffw_norm_1"},
    Name{"post_feedforward_layernorm_2", "post_ffw_norm_2"},
    Name{"layer_scalar", "layer_output_scale"},

    Name{"eh_proj", "nextn.eh_proj"},
    Name{"enorm", "nextn.enorm"},
    Name{"hnorm", "nextn.hnorm"},
    Name{"shared_head.norm", "nextn.shared_head_norm"},

    Name{"attn_hyper_connection.hc_norm", "hc_attn_norm"},
    Name{"attn_hyper_connection.input_mix_weight_up", "hc_attn_up"},
    Name{"attn_hyper_connection.input_mix_weight_down", "hc_attn_down"},
    Name{"attn_hyper_connection.block_inject_weight", "hc_attn_inject"},
    Name{"attn_hyper_connection.input_mix_weight_down", "hc_attn_down_inject", true},
    Name{"attn_hyper_connection.block_inject_weight", "hc_attn_down_inject", true, 1},
    Name{"mlp_hyper_connection.hc_norm", "hc_ffn_norm"},
    Name{"mlp_hyper_connection.input_mix_weight_up", "hc_ffn_up"},
    Name{"mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down"},
    Name{"mlp_hyper_connection.block_inject_weight", "hc_ffn_inject"},
    Name{"mlp_hyper_connection.input_mix_weight_down", "hc_ffn_down_inject", true},
    Name{"mlp_hyper_connection.block_inject_weight", "hc_ffn_down_inject", true, 1},

    Name{"ple.key_proj", "ple_key"},
    Name{"ple.value_proj", "ple_value"},
    Name{"ple.norm_key", "ple_norm_key"},
    Name{"ple.norm_query", "ple_norm_query"},
    Name{"ple.norm_conv", "ple_norm_conv"},
    Name{"ple.conv1d", "ple_conv1d"},

    Name{"self_attn.q_proj", "attn_q"},
    Name{"self_attn.k_proj", "attn_k"},
    Name{"self_attn.v_proj", "attn_v"},
    Name{"self_attn.q_proj", "attn_qkv", true},
    Name{"self_attn.k_proj", "attn_qkv", true, 2},
    Name{"self_attn.v_proj", "attn_qkv", true, 1},
    Name{"self_attn.o_proj", "attn_output"},
    Name{"self_attn.o_proj", "attn_out"},
    Name{"self_attn.out_proj", "attn_output"},
    Name{"self_attn.q_norm", "attn_q_norm"},
    Name{"self_attn.k_norm", "attn_k_norm"},
    Name{"self_attn.q_layernorm", "attn_q_norm"},
    Name{"self_attn.k_layernorm", "attn_k_norm"},
    Name{"self_attn.sinks", "attn_sinks"},
    Name{"self_attn.indexer.q_proj", "indexer.q_proj"},
    Name{"self_attn.indexer.k_proj", "indexer.k_proj"},
    Name{"self_attn.indexer.q_layernorm", "indexer.q_norm"},
    Name{"self_attn.indexer.k_layernorm", "indexer.k_norm"},

    Name{"conv.in_proj", "shortconv.in_proj"},
    Name{"conv.conv", "shortconv.conv"},
    Name{"conv.out_proj", "shortconv.out_proj"},

    Name{"mamba.in_proj", "ssm_in"},
    Name{"mamba.conv1d", "ssm_conv1d"},
    Name{"mamba.dt_bias", "ssm_dt"},
    Name{"mamba.A_log", "ssm_a"},
    Name{"mamba.D", "ssm_d"},
    Name{"mamba.norm", "ssm_norm"},
    Name{"mamba.out_proj", "ssm_out"},

    Name{"linear_attn.in_proj_qkv", "attn_qkv"},
    Name{"linear_attn.in_proj_z", "attn_gate"},
    Name{"linear_attn.in_proj_b", "ssm_beta"},
    Name{"linear_attn.in_proj_a", "ssm_alpha"},
    Name{"linear_attn.in_proj_qkv", "attn_qkv_gate", true},
    Name{"linear_attn.in_proj_z", "attn_qkv_gate", true, 1},
    Name{"linear_attn.in_proj_b", "ssm_beta_alpha", true},
    Name{"linear_attn.in_proj_a", "ssm_beta_alpha", true, 1},
    Name{"linear_attn.in_proj_qkvz", "ssm_in"},
    Name{"linear_attn.in_proj_ba", "ssm_ba"},
    Name{"linear_attn.conv1d", "ssm_conv1d"},
    Name{"linear_attn.dt_bias", "ssm_dt"},
    Name{"linear_attn.A_log", "ssm_a"},
    Name{"linear_attn.norm", "ssm_norm"},
    Name{"linear_attn.out_proj", "ssm_out"},

    Name{"mlp.gate", "ffn_gate_inp"},
    Name{"mlp.router", "ffn_gate_inp"},
    Name{"mlp.router.layer", "ffn_gate_inp"},
    Name{"mlp.expert_bias", "exp_probs_b"},
    Name{"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
    Name{"mlp.e_score_correction_bias", "exp_probs_b"},
    Name{"mlp.gate.e_score_correction_bias", "exp_probs_b"},
    Name{"mlp.fc1_latent_proj", "ffn_latent_down"},
    Name{"mlp.fc2_latent_proj", "ffn_latent_up"},
    Name{"router.proj", "ffn_gate_inp"},
    Name{"router.scale", "ffn_gate_inp.scale"},
    Name{"router.per_expert_scale", "ffn_down_exps.scale"},
};

// The projections of any feed-forward. Their names end in _exps or _shexp for experts.
constexpr std::array kProjectionNames = {
    Name{"gate_proj", "ffn_gate"},
    Name{"up_proj", "ffn_up"},
    Name{"down_proj", "ffn_down"},
    Name{"gate_proj", "ffn_gate_up", true},
    Name{"up_proj", "ffn_gate_up", true, 1},
    Name{"fc1", "ffn_up"},
    Name{"fc2", "ffn_down"},
};

// After "mtp.". A file has the draft head in one block, with the names that GLM gives it.
constexpr std::array kDraftHeadNames = {
    Name{"fc", "eh_proj"},
    Name{"pre_fc_norm_embedding", "enorm"},
    Name{"pre_fc_norm_hidden", "hnorm"},
    Name{"norm", "shared_head.norm"},
    Name{"layers.1.norm", "post_attention_layernorm"},
    Name{"layers.1.final_layernorm", "shared_head.norm"},
};

constexpr std::array kIntegerNames = {
    Name{"layer_multipliers", "ple.layer_multipliers"},
    Name{"ngram_heads_offsets", "ple.head_offsets"},
    Name{"ngram_heads_vocab_sizes", "ple.head_vocab_sizes"},
};

template <std::size_t kCount>
std::vector<Place> look_up(const std::array<Name, kCount>& names, std::string_view ours,
                           std::string_view prefix = "", std::string_view suffix = "") {
  std::vector<Place> places;
  for (const Name& name : names) {
    if (name.ours == ours) {
      places.push_back(
          {fmt::format("{}{}{}", prefix, name.theirs, suffix), name.is_joined, name.from_end});
    }
  }
  return places;
}

}  // namespace

std::vector<Place> places_of(std::string_view module, bool is_stack) {
  constexpr std::string_view kLayers = "layers.";
  const std::string_view last = module.substr(module.rfind('.') + 1);
  const std::size_t at = module.find(kLayers);
  if (at == module.npos || last == "ngram_embedding") {
    return look_up(kTrunkNames, last);
  }
  const std::string_view numbered = module.substr(at + kLayers.size());
  const std::size_t dot = numbered.find('.') + 1;
  const std::string block = fmt::format("blk.{}", numbered.substr(0, dot));
  std::string rest(numbered.substr(dot));
  for (const std::string_view parent : {"block_sparse_moe.", "feed_forward."}) {
    if (rest.starts_with(parent)) {
      rest.replace(0, parent.size(), "mlp.");
    }
  }
  // Nemotron calls a layer's one block `mixer`, whatever its kind.
  constexpr std::string_view kMixer = "mixer.";
  for (const char* kind : {"mamba.", "self_attn.", "mlp."}) {
    const std::string ours = rest.starts_with(kMixer) ? kind + rest.substr(kMixer.size()) : rest;
    if (std::vector<Place> places = look_up(kLayerNames, ours, block); !places.empty()) {
      return places;
    }
  }
  const char* const single = rest.find("shared") == rest.npos ? "" : "_shexp";
  return look_up(kProjectionNames, last, block, is_stack ? "_exps" : single);
}

std::string with_draft_head_in(int block, std::string_view module) {
  constexpr std::string_view kHead = "mtp.";
  constexpr std::string_view kLayer = "layers.0.";
  if (!module.starts_with(kHead)) {
    return std::string(module);
  }
  const std::string_view rest = module.substr(kHead.size());
  const std::vector<Place> renamed = look_up(kDraftHeadNames, rest);
  return fmt::format("layers.{}.{}", block,
                     renamed.empty() ? rest.substr(kLayer.size()) : renamed[0].name);
}

std::string key_of_integers(std::string_view tensor) {
  const std::vector<Place> places = look_up(kIntegerNames, tensor.substr(tensor.rfind('.') + 1));
  return places.empty() ? std::string(tensor) : places[0].name;
}

}  // namespace moerun::gguf
