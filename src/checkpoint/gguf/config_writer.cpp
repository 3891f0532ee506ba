#include "checkpoint/gguf/config_writer.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "checkpoint/gguf/block_matrix.h"

namespace moerun::gguf {
namespace {

constexpr int kMaxBlocks = 1024;

const Tensor& needed_tensor(const File& file, const char* name) {
  const auto found = file.tensors.find(name);
  if (found == file.tensors.end()) {
    fail("{} has no tensor {}, so it is not a whole model", file.name(), name);
  }
  return found->second;
}

}  // namespace

ConfigWriter::ConfigWriter(const File& file) : file_(file), prefix_(file.architecture() + ".") {
  const Config& keys = file.keys();
  keys.allow_only(full("attention.causal"), true);
  layers_ = needed_size("block_count") - size("nextn_predict_layers");
  if (layers_ < 1 || layers_ > kMaxBlocks) {
    keys.reject(full("block_count"), fmt::format("a model has from 1 to {} layers", kMaxBlocks));
  }
  const int hidden = needed_size("embedding_length");
  const int heads = needed_size("attention.head_count");
  head_size_ = size("attention.key_length") > 0 ? size("attention.key_length") : hidden / heads;
  config_ = {{"num_hidden_layers", layers_},
             {"hidden_size", hidden},
             {"num_attention_heads", heads},
             {"head_dim", head_size_},
             {"max_position_embeddings", needed_size("context_length")},
             {"rms_norm_eps", keys.positive(full("attention.layer_norm_rms_epsilon"))},
             {"vocab_size", needed_tensor(file, "token_embd.weight").shape.front()},
             {"tie_word_embeddings", !file.tensors.contains("output.weight")},
             {"attention_bias", has("attn_q.bias") || has("attn_qkv.bias")},
             {"num_local_experts", size("expert_count")}};
  if (size("attention.key_length_swa") == 0) {  // Otherwise heads differ by layer.
    copy_size("num_key_value_heads", "attention.head_count_kv");
  }
  copy_size("intermediate_size", "feed_forward_length");
  copy_size("moe_intermediate_size", "expert_feed_forward_length");
  copy_size("num_experts_per_tok", "expert_used_count");
  copy_size("sliding_window", "attention.sliding_window");
  copy_real("rope_theta", "rope.freq_base");
  if (const int turned = size("rope.dimension_count"); turned > 0 && head_size_ > 0) {
    // Families round the product down.
    config_["partial_rotary_factor"] = turned == head_size_ ? 1 : (turned + 0.5) / head_size_;
  }
}

std::string ConfigWriter::full(std::string_view key) const {
  return prefix_ + std::string(key);
}

std::vector<double> ConfigWriter::numbers(std::string_view key) const {
  return file_.metadata.numbers(full(key));
}

int ConfigWriter::size(std::string_view key) const {
  std::vector<double> sizes = numbers(key);
  std::erase(sizes, 0);
  if (sizes.empty()) {
    return 0;
  }
  if (std::ranges::count(sizes, sizes[0]) != std::ssize(sizes)) {
    file_.keys().reject(full(key), "a size that differs by layer is not supported");
  }
  if (sizes[0] < 1 || sizes[0] > Config::kMaxSize || sizes[0] != std::floor(sizes[0])) {
    file_.keys().reject(full(key), fmt::format("it must be from 0 to {}", Config::kMaxSize));
  }
  return static_cast<int>(sizes[0]);
}

int ConfigWriter::needed_size(std::string_view key) const {
  const int value = size(key);
  if (value == 0) {
    file_.keys().reject(full(key), "it is needed, and must be above zero");
  }
  return value;
}

double ConfigWriter::real(std::string_view key) const {
  return file_.keys().get<double>(full(key), 0) == 0 ? 0 : file_.keys().positive(full(key));
}

bool ConfigWriter::flag(std::string_view key, bool fallback) const {
  return file_.keys().get<bool>(full(key), fallback);
}

void ConfigWriter::copy_size(const char* field, std::string_view key) {
  if (const int value = size(key); value > 0) {
    config_[field] = value;
  }
}

void ConfigWriter::copy_real(const char* field, std::string_view key) {
  if (const double value = real(key); value > 0) {
    config_[field] = value;
  }
}

std::vector<int> ConfigWriter::layers_with(std::string_view tensor, bool has) const {
  std::vector<int> layers;
  for (int layer = 0; layer < layers_; ++layer) {
    if (file_.tensors.contains(fmt::format("blk.{}.{}", layer, tensor)) == has) {
      layers.push_back(layer);
    }
  }
  return layers;
}

void ConfigWriter::mark_layers(std::string_view tensor, const char* kind) {
  std::vector<std::string> types(layers_, "full_attention");
  for (const int layer : layers_with(tensor)) {
    types[layer] = kind;
  }
  config_["layer_types"] = types;
}

void ConfigWriter::write_rope_scaling(const std::string& usual_type, bool usually_truncates) {
  copy_size("original_max_position_embeddings", "rope.scaling.original_context_length");
  const double factor = real("rope.scaling.factor") > 0
                            ? real("rope.scaling.factor")
                            : real("rope.scale_linear");  // Its old key.
  const auto type = file_.keys().get<std::string>(full("rope.scaling.type"), usual_type);
  const bool is_scaled = factor > 0 && type != "none";
  if (file_.tensors.contains("rope_freqs.weight")) {
    if (is_scaled && factor != 1) {
      file_.keys().reject(full("rope.scaling.factor"), "that is not supported beside rope_freqs");
    }
    write_rope_factors("rope_freqs.weight", "rope_freqs.weight");
  } else if (file_.tensors.contains("rope_factors_long.weight")) {
    write_rope_factors("rope_factors_short.weight", "rope_factors_long.weight");
  } else if (is_scaled) {
    Json scaling = {{"rope_type", type},
                    {"factor", factor},
                    {"truncate", flag("rope.scaling.yarn_truncate", usually_truncates)}};
    for (const auto& [field, key] : {std::pair("attention_factor", "rope.scaling.yarn_attn_factor"),
                                     {"beta_fast", "rope.scaling.yarn_beta_fast"},
                                     {"beta_slow", "rope.scaling.yarn_beta_slow"}}) {
      if (real(key) > 0) {
        scaling[field] = real(key);
      }
    }
    config_["rope_scaling"] = scaling;
  }
}

// Each frequency is divided by a tensor's value. Llama 3's scaling is stored so too.
void ConfigWriter::write_rope_factors(const char* short_tensor, const char* long_tensor) {
  const auto factors = [&](const char* name) {
    const std::vector<float> values = values_of(needed_tensor(file_, name));
    if (!std::ranges::all_of(values, [](float value) { return std::isnormal(value); })) {
      fail("{}: tensor {} holds a zero, or a value that is not finite", file_.name(), name);
    }
    return values;
  };
  const double amplitude =
      real("rope.scaling.attn_factor") > 0 ? real("rope.scaling.attn_factor") : 1;
  config_["rope_scaling"] = {{"rope_type", "longrope"},
                             {"short_factor", factors(short_tensor)},
                             {"long_factor", factors(long_tensor)},
                             {"short_mscale", amplitude},
                             {"long_mscale", amplitude}};
}

}  // namespace moerun::gguf
