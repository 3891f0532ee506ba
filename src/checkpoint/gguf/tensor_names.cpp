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
};

// Within a layer. Every feed-forward is called `mlp` here, whatever its family's name for it.
constexpr std::array kLayerNames = {
    Name{"input_layernorm", "attn_norm"},
    Name{"operator_norm", "attn_norm"},
    Name{"post_attention_layernorm", "ffn_norm"},
    Name{"post_attention_layernorm", "post_attention_norm"},
    Name{"ffn_norm", "ffn_norm"},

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
};

// The projections of any feed-forward. Their names end in _exps or _shexp for experts.
constexpr std::array kProjectionNames = {
    Name{"gate_proj", "ffn_gate"},           Name{"up_proj", "ffn_up"},
    Name{"down_proj", "ffn_down"},           Name{"gate_proj", "ffn_gate_up", true},
    Name{"up_proj", "ffn_gate_up", true, 1},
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
  if (at == module.npos) {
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
  if (std::vector<Place> places = look_up(kLayerNames, rest, block); !places.empty()) {
    return places;
  }
  const char* const single = rest.find("shared") == rest.npos ? "" : "_shexp";
  return look_up(kProjectionNames, last, block, is_stack ? "_exps" : single);
}

}  // namespace moerun::gguf
