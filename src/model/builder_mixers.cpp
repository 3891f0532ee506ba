// ModelBuilder's attention and recurrent mixers.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/fail.h"
#include "model/builder.h"
#include "model/row_view.h"

namespace moerun {
namespace {

int divisor_of(const Config& config, std::string_view key, int heads, int fallback) {
  const int divisor = config.size(key, fallback);
  if (heads % divisor != 0) {
    config.reject(key, fmt::format("it must divide the {} heads", heads));
  }
  return divisor;
}

std::vector<int> first_numbers(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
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
  const HeadLayout& turning = options.layout != nullptr ? *options.layout : layout_;
  const int size = turning.size();
  const HeadLayout layout = options.rotary ? turning : HeadLayout{nullptr, first_numbers(size)};
  Attention block;
  block.heads = heads_;
  block.kv_heads = options.kv_heads > 0
                       ? options.kv_heads
                       : divisor_of(config_, "num_key_value_heads", heads_, heads_);
  block.head_size = size;
  block.scale = static_cast<float>(options.scale > 0 ? options.scale : 1 / std::sqrt(size));
  block.window = options.window;
  block.segment = options.segment;
  block.rope = layout.rope;

  const std::string module = std::string(options.module) + ".";
  const std::string prefix = scope() + module;
  const auto project = [&](const char* name, int rows, Role role) {
    return weights_.linear({prefix, name, {1, rows, model_.hidden_size}, role, options.biased});
  };
  const int stride = options.gated ? 2 * size : size;
  const Linear query = project("q_proj", heads_ * stride, Role::query);
  const Linear key = project("k_proj", block.kv_heads * size, Role::key);
  block.query = select_rows(query, rows_of_heads(heads_, stride, 0, layout.order));
  block.key = select_rows(key, rows_of_heads(block.kv_heads, size, 0, layout.order));
  if (options.gated) {
    block.gate = select_rows(query, rows_of_heads(heads_, stride, size, first_numbers(size)));
  }
  if (!options.keys_are_values) {
    block.value = project("v_proj", block.kv_heads * size, Role::value);
  }
  if (options.normed_values) {
    block.value_norm = Norm{std::vector<float>(size, 1), epsilon()};
  }
  block.output = mixer_output(module + options.output, heads_ * size, options.output_biased);
  add_head_norms(block, options, layout);
  if (options.sinks) {
    block.sinks = weights_.vector({prefix + "sinks", heads_, Role::sinks});
  }
  if (options.indexed) {
    block.indexer = indexer(module + "indexer.");
  }
  weights_.skip(prefix + "rotary_emb");  // Old checkpoints hold the frequencies too.
  return block;
}

void ModelBuilder::check_attention_type(const AttentionOptions& options) const {
  std::string type = options.window > 0 ? "sliding_attention" : "full_attention";
  if (options.segment > 0) {
    type = "chunked_attention";
  }
  const std::string given = layer_type(type);
  if (given != type && "full_" + given != type &&
      !(options.indexed && given == "indexed_attention")) {
    config_.reject(layer_types_key_, fmt::format("layer {} cannot be {}", layer(), given));
  }
}

void ModelBuilder::add_head_norms(Attention& block, const AttentionOptions& options,
                                  const HeadLayout& layout) {
  if (options.head_norm == HeadNorm::weightless) {
    // The model has it after RoPE, which changes a head's length by the amplitude alone.
    const float amplitude = positions_.rope.amplitude;
    block.query_norm = block.key_norm =
        Norm{std::vector(block.head_size, 1 / amplitude), epsilon() / (amplitude * amplitude)};
  } else if (options.head_norm != HeadNorm::none) {
    const auto read = [&](char letter, int heads, Role role) {
      const int covered = options.head_norm == HeadNorm::over_all_heads ? heads : 1;
      return head_norm(fmt::format("{}.{}_{}", options.module, letter, options.norm_name), layout,
                       covered, role);
    };
    block.query_norm = read('q', block.heads, Role::query_norm);
    block.key_norm = read('k', block.kv_heads, Role::norm);
  } else if (layout.rope && layout.rope->amplitude != 1 && layout.turned < layout.size()) {
    config_.reject(config_.spelling("rope_scaling", "rope_parameters"),
                   "on a part of each head, it needs norms on queries and keys");
  }
}

Norm ModelBuilder::head_norm(const std::string& module, const HeadLayout& layout, int heads,
                             Role role) {
  const int size = layout.size();
  Norm result = norm(scope() + module, heads * size, role);
  // Backends apply the amplitude to a whole head, and the model only to what turns.
  for (int index = 0; layout.rope && index < heads * size; ++index) {
    result.gain[index] /= index % size < layout.turned ? 1 : layout.rope->amplitude;
  }
  result.gain = select_values(result.gain, rows_of_heads(heads, size, 0, layout.order));
  return result;
}

Indexer ModelBuilder::indexer(const std::string& module) {
  constexpr int kLargestGroup = 64;  // A page of the cache.
  config_.allow_only("indexer_kv_heads", 1);
  Indexer block;
  block.heads = config_.size("indexer_n_heads");
  const int size = block.head_size = times(block.heads, "indexer_head_dim") / block.heads;
  if (const auto turned = 2 * std::ssize(positions_.rope.frequencies);
      size % 2 != 0 || size < turned) {
    config_.reject("indexer_head_dim",
                   fmt::format("it must be even, and hold the {} elements that turn", turned));
  }
  block.group_size = config_.size("indexer_compress_ratio");
  if (kLargestGroup % block.group_size != 0) {
    config_.reject("indexer_compress_ratio", fmt::format("it must divide {}", kLargestGroup));
  }
  block.budget = config_.size("indexer_budget") / block.group_size;
  if (block.budget * block.group_size != config_.size("indexer_budget")) {
    config_.reject("indexer_budget", "it must be a multiple of indexer_compress_ratio");
  }
  if (!indexer_layout_) {
    indexer_layout_ = head_layout(positions_, size);
  }
  const std::vector<int>& order = indexer_layout_->order;
  block.rope = indexer_layout_->rope;
  const int query_rows = block.heads * size;
  const bool is_split = weights_.order().splits_indexer;
  const Linear query = is_split ? mixer_input(module + "q_proj", query_rows, false)
                                : mixer_input(module + "index_qk_proj", query_rows + size, false);
  const Linear key = is_split ? mixer_input(module + "k_proj", size, false) : query;
  block.query = select_rows(query, rows_of_heads(block.heads, size, 0, order));
  block.key = select_rows(key, rows_of_heads(1, size, is_split ? 0 : query_rows, order));
  block.query_norm = head_norm(module + "q_layernorm", *indexer_layout_, 1, Role::norm);
  block.key_norm = head_norm(module + "k_layernorm", *indexer_layout_, 1, Role::norm);
  return block;
}

ShortConvolution ModelBuilder::short_convolution() {
  const int channels = model_.hidden_size;
  const bool biased = config_.get<bool>("conv_bias", false);
  return {mixer_input("conv.in_proj", 3 * channels, biased),
          convolution("conv.conv", channels, "conv_L_cache", biased),
          mixer_output("conv.out_proj", channels, biased)};
}

Mamba2 ModelBuilder::mamba2(const MambaOptions& options) {
  const std::string& module = options.module;
  Mamba2 block;
  block.heads = config_.size(options.heads);
  const int inner = times(block.heads, options.head_size);
  block.head_size = inner / block.heads;
  block.groups = divisor_of(config_, options.groups, block.heads, options.default_groups);
  for (const char* limit : {"time_step_limit", "mamba_dt_limit"}) {
    config_.allow_only(limit, std::vector{0.0, HUGE_VAL});
  }
  block.state_size = config_.size(options.state_size);
  const int channels = inner + times(2 * block.groups, options.state_size);
  const bool biased = config_.get<bool>(options.bias, false);
  block.input = mixer_input(module + ".in_proj", inner + channels + block.heads, biased);
  block.convolution = convolution(module + ".conv1d", channels, options.convolution_width,
                                  config_.get<bool>(options.convolution_bias, true));
  block.decay = decay(module, block.heads);
  block.skip = layer_values(module + ".D", block.heads);
  block.norm = norm(scope() + module + ".norm", inner);
  block.norm.groups = block.groups;
  block.output = mixer_output(module + ".out_proj", inner, biased);
  return block;
}

DeltaRule ModelBuilder::delta_rule(const DeltaRuleOptions& options) {
  DeltaRule block;
  block.gate_curve = options.gate_curve;
  block.heads = config_.size("linear_num_value_heads");
  block.key_heads = divisor_of(config_, "linear_num_key_heads", block.heads, block.heads);
  block.cycles_keys = weights_.order().cycles_key_heads;
  block.key_size = config_.size("linear_key_head_dim");
  block.value_size = config_.size("linear_value_head_dim");
  const int inner = times(block.heads, "linear_value_head_dim");
  const int channels = inner + times(2 * block.key_heads, "linear_key_head_dim");
  read_delta_inputs(block, options, channels);
  block.convolution = convolution("linear_attn.conv1d", channels, "linear_conv_kernel_dim", false);
  block.decay = decay("linear_attn", block.heads);
  block.norm = norm(scope() + "linear_attn.norm", block.value_size);
  block.output = mixer_output("linear_attn.out_proj", inner, false);
  return block;
}

void ModelBuilder::read_delta_inputs(DeltaRule& block, const DeltaRuleOptions& options,
                                     int channels) {
  const auto read = [&](const char* name, int rows) {
    return mixer_input(std::string("linear_attn.in_proj_") + name, rows, false);
  };
  const int inner = block.heads * block.value_size;
  // Each key head's `count` rows, which start at `first` among its own.
  const auto rows_of = [&](const Linear& joined, int first, int count) {
    const int stride = joined.weight->rows() / block.key_heads;
    return rows_of_heads(block.key_heads, stride, first, first_numbers(count));
  };
  if (options.by_key_head && !weights_.order().splits_qkv_and_z) {
    const Linear all = read("qkvz", channels + inner);
    const int size = block.key_size;
    const int values = inner / block.key_heads;
    std::vector<int> rows = rows_of(all, 0, size);
    std::ranges::copy(rows_of(all, size, size), std::back_inserter(rows));
    std::ranges::copy(rows_of(all, 2 * size, values), std::back_inserter(rows));
    block.qkv = select_rows(all, rows);
    block.z = select_rows(all, rows_of(all, 2 * size + values, values));
  } else {
    block.qkv = read("qkv", channels);
    block.z = read("z", inner);
  }
  if (options.by_key_head) {
    const Linear both = read("ba", 2 * block.heads);
    const int sharing = block.heads / block.key_heads;
    block.b = select_rows(both, rows_of(both, 0, sharing));
    block.a = select_rows(both, rows_of(both, sharing, sharing));
  } else {
    block.a = read("a", block.heads);
    block.b = read("b", block.heads);
  }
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
  result.taps = weights_.vector(
      {scope() + module + ".weight", times(channels, width_key), Role::norm, result.width});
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
