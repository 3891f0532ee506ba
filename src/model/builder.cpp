#include "model/builder.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "model/facts.h"
#include "model/row_view.h"

namespace moerun {
namespace {

constexpr const char* kHead = "lm_head";
constexpr int kMaxLayers = 1024;

int read_layer_count(const Config& config, std::span<const std::string> types) {
  const int count =
      types.empty() ? config.size("num_hidden_layers") : static_cast<int>(types.size());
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

RouterOptions biased_sigmoid_router(const Config& config, const std::string& module) {
  config.allow_only("n_group", 1);
  config.allow_only("topk_group", 1);
  config.allow_only("norm_topk_prob", true);
  config.allow_only<std::string>("scoring_func", "sigmoid");
  const double weight_scale = config.positive("routed_scaling_factor", 1);
  return {.module = module,
          .rule = RouterRule::sigmoid_of_chosen,
          .selection_bias = module + ".e_score_correction_bias",
          .weight_scale = weight_scale,
          .sum_epsilon = 1e-20,
          .stays_float = true,
          .count_key = "n_routed_experts"};
}

ModelBuilder::ModelBuilder(const ModelSource& source, const TrunkOptions& options)
    : config_(source.config),
      weights_(source.weights),
      trunk_(options),
      draft_head_search_(source.draft_head),
      layers_scope_(in_body("layers.")),
      layer_count_(read_layer_count(config_, options.layer_types)),
      layer_types_key_(config_.spelling("layer_types", "layers_block_type")),
      layer_types_(options.layer_types.begin(), options.layer_types.end()),
      heads_(config_.size("num_attention_heads")),
      tied_(
          source.tied.value_or(config_.get<bool>("tie_word_embeddings", options.tied_by_default))) {
  const Config& config = config_;
  if (layer_types_.empty()) {
    layer_types_ = config.get<std::vector<std::string>>(layer_types_key_, layer_types_);
  }
  if (!layer_types_.empty() && std::ssize(layer_types_) < layer_count_) {
    config.reject(layer_types_key_, fmt::format("there are {} layers", layer_count_));
  }
  if (const auto name = config.get<std::string>(options.silu_key, "silu");
      name != "silu" && name != "swish") {
    config.reject(options.silu_key, "only silu is supported");
  }
  const int head_size = read_head_size(config, heads_);
  positions_ = read_positions(config, head_size, options.rope, source.context);
  layout_ = head_layout(positions_, head_size);
  model_.max_context = positions_.max_context;
  model_.streams = options.streams;
  model_.hidden_size = times(options.streams, "hidden_size") / options.streams;
  model_.vocab_size = config.size("vocab_size");
  model_.embedding_scale = static_cast<float>(options.embedding_scale);
  model_.logit_scale = static_cast<float>(options.logit_scale);
  model_.logit_cap = static_cast<float>(options.logit_cap);
  // Some savers keep a tied matrix under the head's name alone.
  model_.embedding =
      weights_
          .linear({.scope = "",
                   .module = in_body(options.embedding),
                   .shape = {1, model_.vocab_size, model_.hidden_size},
                   .role = Role::embedding,
                   .fallback = tied_ ? OtherModule{std::string(trunk_.prefix) + kHead} : Layout{}})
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
  return gated_mlp(options, 1, model_.hidden_size);
}

RoutedExperts ModelBuilder::routed_experts(const RouterOptions& router, const MlpOptions& experts,
                                           const std::optional<SharedOptions>& shared,
                                           const std::optional<LatentOptions>& latent) {
  const int count = config_.size(config_.spelling(router.count_key, "num_local_experts"));
  const int top_k = config_.size(router.top_k_key);
  if (top_k > count) {
    config_.reject(router.top_k_key, fmt::format("there are only {} experts", count));
  }
  const int hidden = model_.hidden_size;
  RoutedExperts block;
  block.router = weights_.linear({scope(),
                                  router.module,
                                  {1, count, hidden},
                                  Role::router,
                                  router.biased,
                                  {},
                                  router.stays_float});
  block.rule = router.rule;
  block.top_k = top_k;
  block.jitter = static_cast<float>(router.jitter);
  block.weight_scale = static_cast<float>(router.weight_scale);
  block.sum_epsilon = static_cast<float>(router.sum_epsilon);
  block.experts = gated_mlp(experts, count, latent ? latent->width : hidden);
  if (latent) {
    const MatrixShape out{1, hidden, latent->width};
    block.latent =
        Latent{mixer_input(latent->in, latent->width, latent->biased),
               weights_.linear({scope(), latent->out, out, Role::value, latent->biased})};
  }
  if (!router.selection_bias.empty()) {
    block.selection_bias = layer_values(router.selection_bias, count);
  }
  if (shared) {
    block.shared = SharedExpert{dense_mlp(shared->mlp)};
    if (!shared->gate.empty()) {
      block.shared->gate = weights_.linear({scope(), shared->gate, {1, 1, hidden}, Role::router});
    }
  }
  return block;
}

Norm ModelBuilder::layer_norm(const std::string& module) {
  return stream_norm(scope() + module);
}

std::vector<float> ModelBuilder::layer_values(const std::string& tensor, int size) {
  return weights_.vector({scope() + tensor, size});
}

Branch ModelBuilder::branch(const std::string& module, Operation operation) {
  if (model_.streams == 1) {
    return {layer_norm(module), std::move(operation)};
  }
  StreamMix mix = stream_mix(scope() + module, true);
  return {mix_norm(scope() + module, Role::norm), std::move(operation), {}, std::move(mix)};
}

void ModelBuilder::add_layer(Operation mixer, Operation feed_forward, std::optional<Branch> first) {
  std::vector<Block> blocks;
  const auto add = [&](Branch only) {
    blocks.push_back({0, {std::move(only)}, static_cast<float>(trunk_.residual_scale)});
  };
  if (first) {
    add(*std::move(first));
  }
  add(branch(trunk_.norms.mixer, std::move(mixer)));
  add(branch(trunk_.norms.feed_forward, std::move(feed_forward)));
  add_layer(std::move(blocks));
}

void ModelBuilder::add_layer(std::vector<Block> blocks) {
  const int index = layer();
  for (Block& block : blocks) {
    block.layer = index;
    model_.blocks.push_back(std::move(block));
  }
}

void ModelBuilder::add_draft_head(const DraftHeadOptions& options,
                                  const std::function<void()>& add_one) {
  if (draft_head_search_ == DraftHeadSearch::none ||
      (draft_head_search_ == DraftHeadSearch::in_config && !options.is_configured)) {
    return;
  }
  std::vector<Block> own_blocks = std::exchange(model_.blocks, {});
  layers_scope_ = options.layers;
  first_layer_ = options.first_layer;
  layer_types_ = options.layer_types;
  try {
    const MatrixShape shape{1, model_.hidden_size, times(2, "hidden_size")};
    const Linear join = weights_.linear({"", options.join, shape, Role::key});
    const Norm embedding_norm = stream_norm(options.embedding_norm);
    const Norm hidden_norm = stream_norm(options.hidden_norm);
    while (layer() < std::ssize(layer_types_)) {
      add_one();
    }
    const auto has_cache = [](const Operation* operation) { return mlp_of(*operation) == nullptr; };
    auto* const attention = model_.blocks.empty()
                                ? nullptr
                                : std::get_if<Attention>(&model_.blocks[0].branches[0].operation);
    if (attention == nullptr || std::ranges::count_if(model_.operations(), has_cache) > 1) {
      fail("its head is not one block of attention, and then feed-forwards");
    }
    attention->first_seen = 1;
    const Norm last = stream_norm(options.norm, Role::final_norm);
    model_.draft_head = DraftHead{embedding_norm, hidden_norm, join, options.blanks_first_token,
                                  model_.blocks,  last};
  } catch (const Error& error) {
    model_.why_no_draft_head = error.what();
  }
  model_.blocks = std::move(own_blocks);
}

void ModelBuilder::skip_drafting_layers(int count) {
  for (int index = 0; index < std::min(count, kMaxLayers); ++index) {
    weights_.skip(in_body(fmt::format("layers.{}", layer_count_ + index)));
  }
}

ModelDescription ModelBuilder::finish() && {
  const std::string last = in_body(trunk_.norms.last);
  if (model_.streams == 1) {
    model_.final_norm = stream_norm(last, Role::final_norm);
  } else {
    model_.final_norm = mix_norm(last, Role::final_norm);
    model_.final_mix = stream_mix(last, false);
  }
  const std::string head = std::string(trunk_.prefix) + kHead;
  if (tied_) {
    model_.head.weight = model_.embedding;
    if (trunk_.head_biased) {
      model_.head.bias = weights_.vector({head + ".bias", model_.vocab_size});
    }
  } else {
    const MatrixShape shape{1, model_.vocab_size, model_.hidden_size};
    model_.head = weights_.linear({"", head, shape, Role::head, trunk_.head_biased});
  }
  weights_.skip(in_body("rotary_emb"));
  return std::move(model_);
}

std::string ModelBuilder::in_body(std::string_view name) const {
  return fmt::format("{}{}{}", trunk_.prefix, trunk_.body, name);
}

std::string ModelBuilder::scope() const {
  return fmt::format("{}{}.", layers_scope_, first_layer_ + layer());
}

float ModelBuilder::epsilon() const {
  return static_cast<float>(config_.positive(trunk_.norms.epsilon_key));
}

int ModelBuilder::times(int count, std::string_view key) const {
  const std::int64_t product = std::int64_t{count} * config_.size(key);
  if (product > Config::kMaxSize) {
    config_.reject(key, fmt::format("{} times that is too large", count));
  }
  return static_cast<int>(product);
}

Norm ModelBuilder::norm(const std::string& module, int size, Role role) {
  return {weights_.vector({module + ".weight", size, role}), epsilon()};
}

Norm ModelBuilder::stream_norm(const std::string& module, Role role) {
  Norm result = norm(module, model_.streams * model_.hidden_size, role);
  result.groups = model_.streams;
  if (trunk_.norms.layer_norm) {
    result.bias = weights_.vector({module + ".bias", model_.hidden_size, role});
  }
  return result;
}

GatedMlp ModelBuilder::gated_mlp(const MlpOptions& options, int count, int inputs) {
  const auto project = [&](std::string_view name, MatrixShape shape, Role role,
                           const Layout& original) {
    const std::string module = fmt::format("{}.{}", options.module, name);
    return weights_.linear({scope(), module, shape, role, options.biased, original});
  };
  const MatrixShape in{count, options.width, inputs};
  const MatrixShape out{count, inputs, options.width};
  if (options.fused && !weights_.order().splits_gate_and_up) {
    const Linear both = project("input_linear", {1, 2 * in.rows, in.columns}, Role::up, {});
    return {half_of_rows(both, false), half_of_rows(both, true),
            project("output_linear", out, Role::down, {}), options.activation};
  }
  return {options.gated ? project("gate_proj", in, Role::gate, options.original.gate) : Linear{},
          project(options.up, in, Role::up, options.original.up),
          project(options.down, out, Role::down, options.original.down), options.activation};
}

}  // namespace moerun
