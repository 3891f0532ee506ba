#include "model/facts.h"

#include "base/fail.h"
#include "base/size_text.h"

namespace moerun {
namespace {

// One item of a list of features, or nothing.
std::string feature(bool present, std::string_view text) {
  return present ? fmt::format(", {}", text) : "";
}

// With a ring of which `span` earlier positions are read.
CacheNeed with_history(CacheNeed need, std::int64_t width, int span) {
  need.state_floats += width * (span + kMaxRewind);
  need.rewind_floats += width * kMaxRewind;
  return need;
}

CacheNeed with_history(const CacheNeed& need, const Convolution& convolution) {
  return convolution.taps.empty() ? need
                                  : with_history(need, convolution.channels(), convolution.span());
}

// A recurrent state is a history of one position. Only the reference keeps all of its ring.
CacheNeed with_state(std::int64_t floats) {
  return with_history({}, floats, 1);
}

// Less those that a block lacks.
std::vector<NamedWeights> present(std::vector<NamedWeights> weights) {
  std::erase_if(weights, [](const NamedWeights& named) {
    return named.linear == nullptr || named.linear->weight == nullptr;
  });
  return weights;
}

template <class Part>
const Linear* linear_of(const std::optional<Part>& part, Linear Part::* member) {
  return part ? &(*part.*member) : nullptr;
}

std::string activation_text(const GatedMlp& mlp) {
  const Curve curve = mlp.activation.curve;
  return feature(curve == Curve::gelu, "GELU") +
         feature(curve == Curve::relu_squared, "squared ReLU") +
         feature(!mlp.has_gate(), "no gate");
}

std::string_view rule_text(RouterRule rule) {
  switch (rule) {
    case RouterRule::softmax_of_chosen:
      return "a softmax over the chosen";
    case RouterRule::softmax_of_all:
      return "a softmax over all";
    case RouterRule::sigmoid_of_chosen:
      return "normalized sigmoids";
    case RouterRule::sparsemixer:
      return "sparsemixer";
    case RouterRule::sigmoid_on_input:
      return "a sigmoid on the input";
  }
  return "";
}

OperationFacts describe(const Attention& block) {
  OperationFacts facts{
      fmt::format("attention, {} heads of {} over {} key and value heads", block.heads,
                  block.head_size, block.kv_heads) +
          feature(block.window > 0, fmt::format("a window of {}", block.window)) +
          feature(block.segment > 0, fmt::format("segments of {}", block.segment)) +
          feature(block.query_norm.has_value(), "normed queries and keys") +
          feature(block.norms_span_heads(), "each over all heads") +
          feature(!block.value.weight, "keys as values") +
          feature(block.value_norm.has_value(), "normed values") + feature(!block.rope, "no RoPE") +
          feature(block.temperature != 0, "queries scaled by position") +
          feature(!block.sinks.empty(), "sinks") +
          feature(block.gate.has_value(), "a gated output"),
      present({{"query", &block.query},
               {"key", &block.key},
               {"value", &block.value},
               {"gate", block.gate ? &*block.gate : nullptr},
               {"index query", linear_of(block.indexer, &Indexer::query)},
               {"index key", linear_of(block.indexer, &Indexer::key)},
               {"output", &block.output}}),
      {.position_values = 2 * block.kv_heads * block.head_size, .reach = block.reach()}};
  if (const std::optional<Indexer>& indexer = block.indexer) {
    facts.summary += fmt::format(", sparse over the best {} groups of {} positions",
                                 indexer->budget, indexer->group_size);
    facts.cache.position_values += ceil_div(indexer->head_size, indexer->group_size);
    facts.cache = with_history(facts.cache, indexer->head_size, indexer->group_size - 1);
  }
  return facts;
}

OperationFacts describe(const ShortConvolution& block) {
  return {fmt::format("short convolution of width {}", block.convolution.width),
          {{"input", &block.input}, {"output", &block.output}},
          with_history({}, block.convolution)};
}

OperationFacts describe(const Mamba2& block) {
  return {fmt::format("Mamba-2, {} heads of {} with a state of {}", block.heads, block.head_size,
                      block.state_size) +
              feature(block.norm.groups > 1, fmt::format("normed in {} groups", block.norm.groups)),
          {{"input", &block.input}, {"output", &block.output}},
          with_history(with_state(std::int64_t{block.heads} * block.head_size * block.state_size),
                       block.convolution)};
}

OperationFacts describe(const DeltaRule& block) {
  return {fmt::format("gated delta rule, {} heads of {} over {} key heads of {}", block.heads,
                      block.value_size, block.key_heads, block.key_size) +
              feature(block.gate_curve == Curve::sigmoid, "a sigmoid gate"),
          {{"q, k, v", &block.qkv},
           {"z", &block.z},
           {"a", &block.a},
           {"b", &block.b},
           {"output", &block.output}},
          with_history(with_state(std::int64_t{block.heads} * block.value_size * block.key_size),
                       block.convolution)};
}

OperationFacts describe(const GatedMlp& block) {
  return {fmt::format("dense feed-forward of width {}", block.width()) + activation_text(block),
          present({{"gate", &block.gate}, {"up", &block.up}, {"down", &block.down}})};
}

OperationFacts describe(const RoutedExperts& block) {
  const GatedMlp& mlp = block.experts;
  OperationFacts facts{fmt::format("{} experts of width {}, top {}, weighted by {}", block.count(),
                                   mlp.width(), block.top_k, rule_text(block.rule)) +
                           feature(!block.selection_bias.empty(), "chosen with a bias") +
                           feature(block.router_norm.has_value(), "a norm for the router") +
                           feature(!block.expert_scales.empty(), "a scale for each") +
                           activation_text(mlp),
                       {{"router", &block.router},
                        {"latent in", linear_of(block.latent, &Latent::in)},
                        {"gate", &mlp.gate, block.top_k},
                        {"up", &mlp.up, block.top_k},
                        {"down", &mlp.down, block.top_k},
                        {"latent out", linear_of(block.latent, &Latent::out)}}};
  if (const std::optional<SharedExpert>& shared = block.shared) {
    facts.summary += fmt::format(", and a shared expert of width {}", shared->mlp.width());
    facts.weights.insert(facts.weights.end(), {{"shared gate", &shared->mlp.gate},
                                               {"shared up", &shared->mlp.up},
                                               {"shared down", &shared->mlp.down}});
    if (shared->gate) {
      facts.weights.push_back({"its weight", &*shared->gate});
    }
  }
  facts.weights = present(std::move(facts.weights));
  return facts;
}

OperationFacts describe(const NgramEmbedding& block) {
  const Matrix& table = *block.table;
  const int earlier_ids = static_cast<int>(block.hash.multipliers.size()) - 1;
  return {fmt::format("n-gram embedding, {} rows of {} from a table of {} in {} that is not loaded",
                      block.hash.heads.size(), table.columns(), size_text(table.bytes()),
                      format_name(table.format())),
          {{"key", &block.key}, {"value", &block.value}},
          with_history(with_history({}, block.convolution), 1, earlier_ids)};
}

std::int64_t bytes_of(const std::vector<NamedWeights>& weights, bool chosen_only) {
  std::int64_t bytes = 0;
  for (const NamedWeights& named : weights) {
    const Matrix& matrix = *named.linear->weight;
    bytes += chosen_only ? named.chosen * matrix.expert_bytes() : matrix.bytes();
  }
  return bytes;
}

std::int64_t bytes_of(const std::vector<Block>& blocks, bool chosen_only) {
  std::int64_t bytes = 0;
  for (const Block& block : blocks) {
    for (const Branch& branch : block.branches) {
      bytes += bytes_of(facts_of(branch.operation).weights, chosen_only) +
               bytes_of(weights_of(branch.mix), chosen_only);
    }
  }
  return bytes;
}

std::int64_t block_and_head_bytes(const ModelDescription& model, bool chosen_only) {
  return bytes_of(model.blocks, chosen_only) + bytes_of(weights_of(model.final_mix), chosen_only) +
         model.head.weight->bytes();
}

std::int64_t draft_head_bytes(const ModelDescription& model, bool chosen_only) {
  const std::optional<DraftHead>& head = model.draft_head;
  return head ? head->join.weight->bytes() + bytes_of(head->blocks, chosen_only) : 0;
}

}  // namespace

OperationFacts facts_of(const Operation& operation) {
  return std::visit([](const auto& block) { return describe(block); }, operation);
}

std::vector<NamedWeights> weights_of(const std::optional<StreamMix>& mix) {
  return present({{"mix in", linear_of(mix, &StreamMix::down)},
                  {"mix out", linear_of(mix, &StreamMix::up)},
                  {"inject", linear_of(mix, &StreamMix::inject)}});
}

CacheNeed cache_need(const Operation& operation) {
  return facts_of(operation).cache;
}

const GatedMlp* mlp_of(const Operation& operation) {
  const auto* routed = std::get_if<RoutedExperts>(&operation);
  return routed != nullptr ? &routed->experts : std::get_if<GatedMlp>(&operation);
}

const GatedMlp& main_mlp(const ModelDescription& model) {
  const GatedMlp* dense = nullptr;
  for (const Operation* operation : model.operations()) {
    if (const auto* routed = std::get_if<RoutedExperts>(operation)) {
      return routed->experts;
    }
    dense = dense != nullptr ? dense : mlp_of(*operation);
  }
  if (dense == nullptr) {
    fail("{} has no feed-forward block", model.name);
  }
  return *dense;
}

std::int64_t one_expert_bytes(const GatedMlp& mlp) {
  return (mlp.has_gate() ? mlp.gate.weight->expert_bytes() : 0) + mlp.up.weight->expert_bytes() +
         mlp.down.weight->expert_bytes();
}

std::int64_t weight_bytes(const ModelDescription& model) {
  const bool tied = model.embedding == model.head.weight;
  return block_and_head_bytes(model, false) + (tied ? 0 : model.embedding->bytes()) +
         draft_head_bytes(model);
}

std::int64_t draft_head_bytes(const ModelDescription& model) {
  return draft_head_bytes(model, false);
}

std::int64_t weight_bytes_per_draft(const ModelDescription& model) {
  return draft_head_bytes(model, true) + model.head.weight->bytes();
}

std::int64_t weight_bytes_per_token(const ModelDescription& model) {
  return block_and_head_bytes(model, true);
}

}  // namespace moerun
