#include "model/builder.h"

#include <cmath>
#include <utility>

#include "base/fail.h"
#include "model/rope.h"

namespace moerun {
namespace {

constexpr const char* kEmbedding = "model.embed_tokens";
constexpr const char* kHead = "lm_head";

int read_head_size(const Config& config, int heads) {
  const int size = config.size("head_dim", config.size("hidden_size") / heads);
  if (size == 0 || size % 2 != 0 || std::int64_t{size} * heads > Config::kMaxSize) {
    config.reject(config.has("head_dim") ? "head_dim" : "num_attention_heads",
                  fmt::format("there cannot be {} heads of size {}", heads, size));
  }
  return size;
}

}  // namespace

MlpLayout module_per_expert(const std::string& list, const std::string& gate, const std::string& up,
                            const std::string& down) {
  return {ModulePerExpert{list, gate}, ModulePerExpert{list, up}, ModulePerExpert{list, down}};
}

ModelBuilder::ModelBuilder(const Config& config, WeightSource& weights, const TrunkOptions& options)
    : config_(config),
      weights_(weights),
      layer_count_(config.size("num_hidden_layers")),
      layer_types_(config.get<std::vector<std::string>>("layer_types", std::vector<std::string>{})),
      heads_(config.size("num_attention_heads")),
      head_size_(read_head_size(config, heads_)),
      tied_(config.get<bool>("tie_word_embeddings", false)) {
  if (!layer_types_.empty() && std::ssize(layer_types_) < layer_count_) {
    config.reject("layer_types", fmt::format("there are {} layers", layer_count_));
  }
  if (const auto name = config.get<std::string>("hidden_act", "silu");
      name != "silu" && name != "swish") {
    config.reject("hidden_act", "only silu is supported");
  }
  Positions positions = read_positions(config, head_size_, options.default_theta);
  model_.rope = std::move(positions.rope);
  model_.max_context = positions.max_context;
  model_.hidden_size = config.size("hidden_size");
  model_.vocab_size = config.size("vocab_size");
  model_.embedding_scale = static_cast<float>(options.embedding_scale);
  model_.residual_scale = static_cast<float>(options.residual_scale);
  model_.logit_scale = static_cast<float>(options.logit_scale);
  // Some savers keep a tied matrix under the head's name alone.
  model_.embedding = weights
                         .linear({.scope = "",
                                  .module = kEmbedding,
                                  .shape = {1, model_.vocab_size, model_.hidden_size},
                                  .role = Role::embedding,
                                  .multiplier = model_.embedding_scale,
                                  .fallback = tied_ ? OtherModule{kHead} : Layout{}})
                         .weight;
}

std::string ModelBuilder::layer_type(const std::string& fallback) const {
  return layer_types_.empty() ? fallback : layer_types_[layer()];
}

void ModelBuilder::refuse_window() const {
  if (config_.get<bool>("use_sliding_window", true) &&
      config_.size("sliding_window", model_.max_context) < model_.max_context) {
    config_.reject("sliding_window", "a window is not supported in this family");
  }
}

Attention ModelBuilder::attention(const AttentionOptions& options) {
  const std::string type = options.window > 0 ? "sliding_attention" : "full_attention";
  if (layer_type(type) != type) {
    config_.reject("layer_types", fmt::format("layer {} cannot be {}", layer(), layer_type(type)));
  }
  Attention block;
  block.heads = heads_;
  block.kv_heads = config_.size("num_key_value_heads", heads_);
  if (heads_ % block.kv_heads != 0) {
    config_.reject("num_key_value_heads", fmt::format("it must divide the {} heads", heads_));
  }
  block.head_size = head_size_;
  const double usual_scale = 1 / std::sqrt(head_size_);
  block.scale = static_cast<float>(options.scale > 0 ? options.scale : usual_scale);
  block.window = options.window;

  const std::string prefix = scope() + "self_attn.";
  const auto project = [&](const char* module, int rows, int columns, Role role, float multiplier) {
    return weights_.linear({prefix, module, {1, rows, columns}, role, options.biased, multiplier});
  };
  const int hidden = model_.hidden_size;
  const float amplitude = model_.rope.amplitude;
  const auto sharpening = static_cast<float>(block.scale / usual_scale) * amplitude * amplitude;
  block.query = project("q_proj", heads_ * head_size_, hidden, Role::query, sharpening);
  block.key = project("k_proj", block.kv_heads * head_size_, hidden, Role::key, 1);
  block.value = project("v_proj", block.kv_heads * head_size_, hidden, Role::value, 1);
  block.output =
      project("o_proj", hidden, heads_ * head_size_, Role::mixer_output, model_.residual_scale);
  if (options.head_norms) {
    block.query_norm = norm(prefix + "q_norm", head_size_, Role::query_norm, sharpening);
    block.key_norm = norm(prefix + "k_norm", head_size_);
  }
  if (options.sinks) {
    block.sinks = weights_.vector({prefix + "sinks", heads_, Role::sinks});
  }
  weights_.skip(prefix + "rotary_emb");  // Old checkpoints hold the frequencies too.
  return block;
}

GatedMlp ModelBuilder::dense_mlp(const MlpOptions& options) {
  return gated_mlp(options, 1, model_.residual_scale);
}

RoutedExperts ModelBuilder::routed_experts(const RouterOptions& router, const MlpOptions& experts) {
  const int count = config_.size(config_.has("num_experts") ? "num_experts" : "num_local_experts");
  const int top_k = config_.size("num_experts_per_tok");
  if (top_k > count) {
    config_.reject("num_experts_per_tok", fmt::format("there are only {} experts", count));
  }
  const MatrixShape shape{1, count, model_.hidden_size};
  // About what is left of unrelated outputs after their weighted mean.
  const float averaging = 1 / std::cbrt(static_cast<float>(top_k));
  return {weights_.linear({scope(), router.module, shape, Role::router, router.biased}),
          router.rule, top_k, gated_mlp(experts, count, model_.residual_scale * averaging)};
}

void ModelBuilder::add_layer(Mixer mixer, FeedForward feed_forward) {
  model_.layers.push_back({norm(scope() + "input_layernorm", model_.hidden_size), std::move(mixer),
                           norm(scope() + "post_attention_layernorm", model_.hidden_size),
                           std::move(feed_forward)});
}

ModelDescription ModelBuilder::finish() && {
  model_.final_norm = norm("model.norm", model_.hidden_size, Role::final_norm,
                           model_.logit_scale / (tied_ ? model_.embedding_scale : 1));
  if (tied_) {
    model_.head.weight = model_.embedding;
    weights_.skip(kHead);
  } else {
    model_.head =
        weights_.linear({"", kHead, {1, model_.vocab_size, model_.hidden_size}, Role::head});
  }
  weights_.skip("model.rotary_emb");
  return std::move(model_);
}

std::string ModelBuilder::scope() const {
  return fmt::format("model.layers.{}.", layer());
}

Norm ModelBuilder::norm(const std::string& module, int size, Role role, float multiplier) {
  return {weights_.vector({module + ".weight", size, role, multiplier}),
          static_cast<float>(config_.positive("rms_norm_eps"))};
}

GatedMlp ModelBuilder::gated_mlp(const MlpOptions& options, int count, float output_multiplier) {
  const auto project = [&](const char* name, MatrixShape shape, Role role, const Layout& original) {
    const float multiplier = role == Role::down ? output_multiplier : 1;
    return weights_.linear(
        {scope(), options.module + name, shape, role, options.biased, multiplier, original});
  };
  const MatrixShape in{count, options.width, model_.hidden_size};
  const MatrixShape out{count, model_.hidden_size, options.width};
  GatedMlp mlp{project(".gate_proj", in, Role::gate, options.original.gate),
               project(".up_proj", in, Role::up, options.original.up),
               project(".down_proj", out, Role::down, options.original.down), options.activation};
  const Matrix& gate = *mlp.gate.weight;
  const Matrix& up = *mlp.up.weight;
  if (gate.format() != up.format()) {
    fail("{}: {} is {} and {} is {}, but they must have the same format and type", config_.file(),
         gate.name(), format_name(gate.format()), up.name(), format_name(up.format()));
  }
  return mlp;
}

}  // namespace moerun
