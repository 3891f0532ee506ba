// ModelBuilder's attention and recurrent mixers.
#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "model/builder.h"
#include "model/row_view.h"

namespace moerun {
namespace {

// `count` times the config's `key`, which must be a size too.
int times(const Config& config, int count, std::string_view key) {
  const std::int64_t product = std::int64_t{count} * config.size(key);
  if (product > Config::kMaxSize) {
    config.reject(key, fmt::format("{} times that is too large", count));
  }
  return static_cast<int>(product);
}

int divisor_of(const Config& config, std::string_view key, int heads, int fallback) {
  const int divisor = config.size(key, fallback);
  if (heads % divisor != 0) {
    config.reject(key, fmt::format("it must divide the {} heads", heads));
  }
  return divisor;
}

// The rows `first` + `order` of each head, where heads are `stride` rows apart.
std::vector<int> rows_of_heads(int heads, int stride, int first, const std::vector<int>& order) {
  std::vector<int> rows;
  for (int head = 0; head < heads; ++head) {
    for (const int index : order) {
      rows.push_back(head * stride + first + index);
    }
  }
  return rows;
}

}  // namespace

Attention ModelBuilder::attention(const AttentionOptions& options) {
  check_attention_type(options);
  Attention block;
  block.heads = heads_;
  block.kv_heads = divisor_of(config_, "num_key_value_heads", heads_, heads_);
  block.head_size = head_size_;
  block.scale = static_cast<float>(options.scale > 0 ? options.scale : 1 / std::sqrt(head_size_));
  block.window = options.window;
  block.segment = options.segment;
  block.rope = options.rotary ? rope_ : nullptr;

  const std::string prefix = scope() + "self_attn.";
  const auto project = [&](const char* module, int rows, Role role) {
    return weights_.linear({prefix, module, {1, rows, model_.hidden_size}, role, options.biased});
  };
  const int stride = options.gated ? 2 * head_size_ : head_size_;
  const Linear query = project("q_proj", heads_ * stride, Role::query);
  const Linear key = project("k_proj", block.kv_heads * head_size_, Role::key);
  std::vector<int> stored_order = head_order_;
  std::ranges::sort(stored_order);
  const std::vector<int>& order = options.rotary ? head_order_ : stored_order;
  block.query = select_rows(query, rows_of_heads(heads_, stride, 0, order));
  block.key = select_rows(key, rows_of_heads(block.kv_heads, head_size_, 0, order));
  if (options.gated) {
    block.gate = select_rows(query, rows_of_heads(heads_, stride, head_size_, stored_order));
  }
  block.value = project("v_proj", block.kv_heads * head_size_, Role::value);
  block.output =
      mixer_output("self_attn." + options.output, heads_ * head_size_, options.output_biased);
  add_head_norms(block, options);
  if (options.sinks) {
    block.sinks = weights_.vector({prefix + "sinks", heads_, Role::sinks});
  }
  weights_.skip(prefix + "rotary_emb");  // Old checkpoints hold the frequencies too.
  return block;
}

void ModelBuilder::check_attention_type(const AttentionOptions& options) const {
  std::string type = options.window > 0 ? "sliding_attention" : "full_attention";
  if (options.segment > 0) {
    type = "chunked_attention";
  }
  if (const std::string given = layer_type(type); given != type && "full_" + given != type) {
    config_.reject(layer_types_key_, fmt::format("layer {} cannot be {}", layer(), given));
  }
}

void ModelBuilder::add_head_norms(Attention& block, const AttentionOptions& options) {
  const float amplitude = rope_->amplitude;
  if (options.head_norm == HeadNorm::weightless) {
    // The model has it after RoPE, which changes a head's length by the amplitude alone.
    const auto epsilon = static_cast<float>(config_.positive(trunk_.norms.epsilon_key));
    block.query_norm = block.key_norm =
        Norm{std::vector(head_size_, 1 / amplitude), epsilon / (amplitude * amplitude)};
  } else if (options.head_norm == HeadNorm::weighted) {
    const auto read = [&](const char* letter, Role role) {
      const std::string module = scope() + "self_attn." + letter + options.norm_name;
      Norm result = norm(module, head_size_, role);
      if (options.rotary) {
        // Backends apply the amplitude to a whole head, and the model only to what turns.
        for (int i = turned_; i < head_size_; ++i) {
          result.gain[i] /= amplitude;
        }
        result.gain = select_values(result.gain, head_order_);
      }
      return result;
    };
    block.query_norm = read("q_", Role::query_norm);
    block.key_norm = read("k_", Role::norm);
  }
}

ShortConvolution ModelBuilder::short_convolution() {
  const int channels = model_.hidden_size;
  const bool biased = config_.get<bool>("conv_bias", false);
  return {mixer_input("conv.in_proj", 3 * channels, biased),
          convolution("conv.conv", channels, "conv_L_cache", biased),
          mixer_output("conv.out_proj", channels, biased)};
}

Mamba2 ModelBuilder::mamba2() {
  Mamba2 block;
  block.heads = config_.size("mamba_n_heads");
  const int inner = times(config_, block.heads, "mamba_d_head");
  block.head_size = inner / block.heads;
  config_.allow_only("mamba_n_groups", 1);  // With more, transformers normalizes each group apart.
  config_.allow_only("time_step_limit", std::vector{0.0, HUGE_VAL});
  block.state_size = config_.size("mamba_d_state");
  const int channels = inner + times(config_, 2, "mamba_d_state");
  const bool biased = config_.get<bool>("mamba_proj_bias", false);
  block.input = mixer_input("mamba.in_proj", inner + channels + block.heads, biased);
  block.convolution = convolution("mamba.conv1d", channels, "mamba_d_conv",
                                  config_.get<bool>("mamba_conv_bias", true));
  block.decay = decay("mamba", block.heads);
  block.skip = weights_.vector({scope() + "mamba.D", block.heads});
  block.norm = norm(scope() + "mamba.norm", inner);
  block.output = mixer_output("mamba.out_proj", inner, biased);
  return block;
}

DeltaRule ModelBuilder::delta_rule() {
  DeltaRule block;
  block.heads = config_.size("linear_num_value_heads");
  block.key_heads = divisor_of(config_, "linear_num_key_heads", block.heads, block.heads);
  block.cycles_keys = weights_.order().cycles_key_heads;
  block.key_size = config_.size("linear_key_head_dim");
  block.value_size = config_.size("linear_value_head_dim");
  const int inner = times(config_, block.heads, "linear_value_head_dim");
  const int channels = inner + times(config_, 2 * block.key_heads, "linear_key_head_dim");
  block.qkv = mixer_input("linear_attn.in_proj_qkv", channels, false);
  block.z = mixer_input("linear_attn.in_proj_z", inner, false);
  block.a = mixer_input("linear_attn.in_proj_a", block.heads, false);
  block.b = mixer_input("linear_attn.in_proj_b", block.heads, false);
  block.convolution = convolution("linear_attn.conv1d", channels, "linear_conv_kernel_dim", false);
  block.decay = decay("linear_attn", block.heads);
  block.norm = norm(scope() + "linear_attn.norm", block.value_size);
  block.output = mixer_output("linear_attn.out_proj", inner, false);
  return block;
}

Linear ModelBuilder::mixer_input(const std::string& module, int rows, bool biased) {
  return weights_.linear({scope(), module, {1, rows, model_.hidden_size}, Role::key, biased});
}

Linear ModelBuilder::mixer_output(const std::string& module, int columns, bool biased) {
  const MatrixShape shape{1, model_.hidden_size, columns};
  return weights_.linear({scope(), module, shape, Role::mixer_output, biased});
}

Convolution ModelBuilder::convolution(const std::string& module, int channels,
                                      std::string_view width_key, bool biased) {
  Convolution result;
  result.width = config_.size(width_key);
  result.taps = weights_.vector({scope() + module + ".weight", times(config_, channels, width_key),
                                 Role::norm, result.width});
  if (biased) {
    result.bias = weights_.vector({scope() + module + ".bias", channels});
  }
  return result;
}

Decay ModelBuilder::decay(const std::string& module, int heads) {
  Decay result{weights_.vector({scope() + module + ".dt_bias", heads}),
               weights_.vector({scope() + module + ".A_log", heads})};
  for (float& rate : result.rate) {
    rate = std::exp(rate);
  }
  return result;
}

}  // namespace moerun
