#include "model/facts.h"

#include "base/fail.h"

namespace moerun {
namespace {

// One item of a list of features, or nothing.
std::string feature(bool present, std::string_view text) {
  return present ? fmt::format(", {}", text) : "";
}

std::int64_t history_floats(const Convolution& convolution) {
  return convolution.taps.empty() ? 0
                                  : std::int64_t{convolution.channels()} * (convolution.width - 1);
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
          feature(!block.rope, "no RoPE") +
          feature(block.temperature != 0, "queries scaled by position") +
          feature(!block.sinks.empty(), "sinks") +
          feature(block.gate.has_value(), "a gated output"),
      {{"query", &block.query}, {"key", &block.key}, {"value", &block.value}},
      {.position_values = 2 * block.kv_heads * block.head_size, .reach = block.reach()}};
  if (block.gate) {
    facts.weights.push_back({"gate", &*block.gate});
  }
  facts.weights.push_back({"output", &block.output});
  return facts;
}

OperationFacts describe(const ShortConvolution& block) {
  return {fmt::format("short convolution of width {}", block.convolution.width),
          {{"input", &block.input}, {"output", &block.output}},
          {.state_floats = history_floats(block.convolution)}};
}

OperationFacts describe(const Mamba2& block) {
  return {fmt::format("Mamba-2, {} heads of {} with a state of {}", block.heads, block.head_size,
                      block.state_size),
          {{"input", &block.input}, {"output", &block.output}},
          {.state_floats = history_floats(block.convolution) +
                           std::int64_t{block.heads} * block.head_size * block.state_size}};
}

OperationFacts describe(const DeltaRule& block) {
  return {fmt::format("gated delta rule, {} heads of {} over {} key heads of {}", block.heads,
                      block.value_size, block.key_heads, block.key_size),
          {{"q, k, v", &block.qkv},
           {"z", &block.z},
           {"a", &block.a},
           {"b", &block.b},
           {"output", &block.output}},
          {.state_floats = history_floats(block.convolution) +
                           std::int64_t{block.heads} * block.value_size * block.key_size}};
}

OperationFacts describe(const GatedMlp& block) {
  return {fmt::format("dense feed-forward of width {}", block.width()),
          {{"gate", &block.gate}, {"up", &block.up}, {"down", &block.down}}};
}

OperationFacts describe(const RoutedExperts& block) {
  const GatedMlp& mlp = block.experts;
  OperationFacts facts{fmt::format("{} experts of width {}, top {}, weighted by {}", block.count(),
                                   mlp.width(), block.top_k, rule_text(block.rule)) +
                           feature(!block.selection_bias.empty(), "chosen with a bias"),
                       {{"router", &block.router},
                        {"gate", &mlp.gate, block.top_k},
                        {"up", &mlp.up, block.top_k},
                        {"down", &mlp.down, block.top_k}}};
  if (const std::optional<SharedExpert>& shared = block.shared) {
    facts.summary += fmt::format(", and a shared expert of width {}", shared->mlp.width());
    facts.weights.insert(facts.weights.end(), {{"shared gate", &shared->mlp.gate},
                                               {"shared up", &shared->mlp.up},
                                               {"shared down", &shared->mlp.down}});
    if (shared->gate) {
      facts.weights.push_back({"its weight", &*shared->gate});
    }
  }
  return facts;
}

std::int64_t block_and_head_bytes(const ModelDescription& model, bool chosen_only) {
  std::int64_t bytes = model.head.weight->bytes();
  for (const Operation* operation : model.operations()) {
    for (const NamedWeights& named : facts_of(*operation).weights) {
      const Matrix& matrix = *named.linear->weight;
      bytes += chosen_only ? named.chosen * matrix.expert_bytes() : matrix.bytes();
    }
  }
  return bytes;
}

}  // namespace

OperationFacts facts_of(const Operation& operation) {
  return std::visit([](const auto& block) { return describe(block); }, operation);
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
  return mlp.gate.weight->expert_bytes() + mlp.up.weight->expert_bytes() +
         mlp.down.weight->expert_bytes();
}

std::int64_t weight_bytes(const ModelDescription& model) {
  const bool tied = model.embedding == model.head.weight;
  return block_and_head_bytes(model, false) + (tied ? 0 : model.embedding->bytes());
}

std::int64_t weight_bytes_per_token(const ModelDescription& model) {
  return block_and_head_bytes(model, true);
}

}  // namespace moerun
