#include "model/builder.h"

#include <utility>

#include "base/fail.h"
#include "model/row_view.h"

namespace moerun {
namespace {

constexpr const char* kEmbedding = "model.embed_tokens";
constexpr const char* kHead = "lm_head";

int read_layer_count(const Config& config) {
  constexpr int kMaxLayers = 1024;
  const int count = config.size("num_hidden_layers");
  if (count > kMaxLayers) {
    config.reject("num_hidden_layers", fmt::format("it must be from 1 to {}", kMaxLayers));
  }
  return count;
}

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
  const std::string gate_and_up = list + ".gate_up_proj";
  return {ModulePerExpert{list, gate, {gate_and_up, RowShare::first_half}},
          ModulePerExpert{list, up, {gate_and_up, RowShare::second_half}},
          ModulePerExpert{list, down, {list + ".down_proj"}}};
}

MlpLayout fused_stacks(const std::string& gate_and_up, const std::string& down, bool transposed) {
  return {FusedStack{gate_and_up, RowShare::first_half, transposed},
          FusedStack{gate_and_up, RowShare::second_half, transposed},
          FusedStack{down, RowShare::all, transposed}};
}

ModelBuilder::ModelBuilder(const ModelSource& source, const TrunkOptions& options)
    : config_(source.config),
      weights_(source.weights),
      trunk_(options),
      layer_count_(read_layer_count(config_)),
      layer_types_key_(config_.spelling("layer_types", "layers_block_type")),
      layer_types_(
          config_.get<std::vector<std::string>>(layer_types_key_, std::vector<std::string>{})),
      heads_(config_.size("num_attention_heads")),
      head_size_(read_head_size(config_, heads_)),
      tied_(
          source.tied.value_or(config_.get<bool>("tie_word_embeddings", options.tied_by_default))) {
  const Config& config = config_;
  if (!layer_types_.empty() && std::ssize(layer_types_) < layer_count_) {
    config.reject(layer_types_key_, fmt::format("there are {} layers", layer_count_));
  }
  if (const auto name = config.get<std::string>("hidden_act", "silu");
      name != "silu" && name != "swish") {
    config.reject("hidden_act", "only silu is supported");
  }
  Positions positions = read_positions(config, head_size_, options.rope, source.context);
  head_order_ = std::move(positions.head_order);
  turned_ = positions.turned;
  rope_ = std::make_shared<Rope>(std::move(positions.rope));
  model_.max_context = positions.max_context;
  model_.hidden_size = config.size("hidden_size");
  model_.vocab_size = config.size("vocab_size");
  model_.embedding_scale = static_cast<float>(options.embedding_scale);
  model_.logit_scale = static_cast<float>(options.logit_scale);
  // Some savers keep a tied matrix under the head's name alone.
  model_.embedding =
      weights_
          .linear({.scope = "",
                   .module = trunk_.prefix + kEmbedding,
                   .shape = {1, model_.vocab_size, model_.hidden_size},
                   .role = Role::embedding,
                   .fallback = tied_ ? OtherModule{trunk_.prefix + kHead} : Layout{}})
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

GatedMlp ModelBuilder::dense_mlp(const MlpOptions& options) {
  return gated_mlp(options, 1);
}

RoutedExperts ModelBuilder::routed_experts(const RouterOptions& router, const MlpOptions& experts,
                                           const std::optional<SharedOptions>& shared) {
  const int count = config_.size(config_.spelling("num_experts", "num_local_experts"));
  const int top_k = config_.size("num_experts_per_tok");
  if (top_k > count) {
    config_.reject("num_experts_per_tok", fmt::format("there are only {} experts", count));
  }
  const int hidden = model_.hidden_size;
  RoutedExperts block;
  block.router =
      weights_.linear({scope(), router.module, {1, count, hidden}, Role::router, router.biased});
  block.rule = router.rule;
  block.top_k = top_k;
  block.jitter = static_cast<float>(router.jitter);
  block.weight_scale = static_cast<float>(router.weight_scale);
  block.experts = gated_mlp(experts, count);
  if (!router.selection_bias.empty()) {
    block.selection_bias = weights_.vector({scope() + router.selection_bias, count});
  }
  if (shared) {
    block.shared = SharedExpert{gated_mlp(shared->mlp, 1)};
    if (!shared->gate.empty()) {
      block.shared->gate = weights_.linear({scope(), shared->gate, {1, 1, hidden}, Role::router});
    }
  }
  return block;
}

void ModelBuilder::add_layer(Operation mixer, Operation feed_forward) {
  const int index = layer();
  Branch first{stream_norm(scope() + trunk_.norms.mixer), std::move(mixer)};
  Branch second{stream_norm(scope() + trunk_.norms.feed_forward), std::move(feed_forward)};
  for (Branch* branch : {&first, &second}) {
    model_.blocks.push_back(
        {index, {std::move(*branch)}, static_cast<float>(trunk_.residual_scale)});
  }
}

ModelDescription ModelBuilder::finish() && {
  model_.final_norm = stream_norm(trunk_.prefix + trunk_.norms.last, Role::final_norm);
  const std::string head = trunk_.prefix + kHead;
  if (tied_) {
    model_.head.weight = model_.embedding;
    if (trunk_.head_biased) {
      model_.head.bias = weights_.vector({head + ".bias", model_.vocab_size});
    }
  } else {
    const MatrixShape shape{1, model_.vocab_size, model_.hidden_size};
    model_.head = weights_.linear({"", head, shape, Role::head, trunk_.head_biased});
  }
  weights_.skip(trunk_.prefix + "model.rotary_emb");
  return std::move(model_);
}

std::string ModelBuilder::scope() const {
  return fmt::format("{}model.layers.{}.", trunk_.prefix, layer());
}

Norm ModelBuilder::norm(const std::string& module, int size, Role role) {
  return {weights_.vector({module + ".weight", size, role}),
          static_cast<float>(config_.positive(trunk_.norms.epsilon_key))};
}

Norm ModelBuilder::stream_norm(const std::string& module, Role role) {
  Norm result = norm(module, model_.hidden_size, role);
  if (trunk_.norms.layer_norm) {
    result.bias = weights_.vector({module + ".bias", model_.hidden_size, role});
  }
  return result;
}

GatedMlp ModelBuilder::gated_mlp(const MlpOptions& options, int count) {
  const auto project = [&](const char* name, MatrixShape shape, Role role, const Layout& original) {
    return weights_.linear({scope(), options.module + name, shape, role, options.biased, original});
  };
  const MatrixShape in{count, options.width, model_.hidden_size};
  const MatrixShape out{count, model_.hidden_size, options.width};
  if (options.fused && !weights_.order().splits_gate_and_up) {
    const Linear both = project(".input_linear", {1, 2 * in.rows, in.columns}, Role::up, {});
    return {half_of_rows(both, false), half_of_rows(both, true),
            project(".output_linear", out, Role::down, {}), options.activation};
  }
  return {project(".gate_proj", in, Role::gate, options.original.gate),
          project(".up_proj", in, Role::up, options.original.up),
          project(".down_proj", out, Role::down, options.original.down), options.activation};
}

}  // namespace moerun
