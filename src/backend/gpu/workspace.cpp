#include "backend/gpu/workspace.h"

#include <algorithm>

namespace moerun::gpu {
namespace {

// A step that returns more rows of logits computes them in turns.
constexpr int kLogitRowsAtOnce = 128;

template <class Size>
std::int64_t largest(const DeviceModel& model, const Size& size) {
  std::int64_t most = 0;
  for (const DeviceLayer& layer : model.layers) {
    most = std::max<std::int64_t>(most, size(layer.attention.block, layer.feed_forward));
  }
  return most;
}

void place_attention(const DeviceModel& model, std::int64_t tokens, Arena& arena, Scratch& out) {
  const auto queries = largest(model, [](auto& block, auto&) { return block.heads * block.head_size; });
  const auto keys = largest(model, [](auto& block, auto&) { return block.kv_heads * block.head_size; });
  const auto head_size = largest(model, [](auto& block, auto&) { return block.head_size; });
  out.rotations = arena.take<float2>(tokens * model.rope_pairs);
  out.projected = arena.take<float>(tokens * (queries + 2 * keys));
  out.queries = arena.take<Bf16>(tokens * queries);
  out.mixed = arena.take<Bf16>(tokens * queries);
  out.attention_partials = arena.take<float>((head_size + 4) * kHeadsOfBlock * kMaxSplitBlocks);
  out.attention_arrivals = arena.take<unsigned>(kMaxSplitBlocks);
}

void place_feed_forward(const DeviceModel& model, std::int64_t tokens, Arena& arena, Scratch& out) {
  const auto experts = largest(model, [](auto&, auto& block) { return block.routing.stride; });
  const auto top_k = largest(model, [](auto&, auto& block) { return block.routing.top_k; });
  const auto inner = largest(model, [](auto&, auto& block) { return block.routing.top_k * block.down.columns(); });
  out.scores = arena.take<float>(tokens * experts);
  out.routed.experts = arena.take<int>(tokens * top_k);
  out.routed.weights = arena.take<float>(tokens * top_k);
  out.routed.by_expert = arena.take<int>(tokens * experts);
  out.expert_counts = arena.take<int>(std::ssize(model.layers) * experts);
  out.most_experts = static_cast<int>(experts);
  out.distinct_experts = arena.take<unsigned long long>(1);
  out.inner = arena.take<Bf16>(tokens * inner);
  out.parts = arena.take<float>(tokens * top_k * out.stream.stride);
}

void place_sampler(const DeviceModel& model, const Capacity& capacity, Arena& arena, Scratch& out) {
  const std::int64_t slots = capacity.slots;
  out.logit_rows = std::max(capacity.slots, std::min(capacity.step_tokens, kLogitRowsAtOnce));
  out.rules = arena.take<SamplingRule>(slots);
  Sampler& sampler = out.sampler;
  sampler.stride = model.head.rows();
  sampler.vocab_size = model.vocab_size;
  sampler.logits = arena.take<float>(std::int64_t{out.logit_rows} * sampler.stride);
  sampler.rules = out.rules;
  sampler.uses = arena.take<TokenUse>(slots * model.vocab_size);
  sampler.states = arena.take<SamplerState>(slots);
  sampler.last_sampled = arena.take<TokenId>(slots);
}

}  // namespace

Caches place_caches(const DeviceModel& model, const Capacity& capacity, Arena& arena) {
  Caches caches;
  for (const DeviceLayer& layer : model.layers) {
    const AttentionBlock& block = layer.attention.block;
    const LayerCache layout = layer_cache(block.window, capacity);
    const std::int64_t page = std::int64_t{block.kv_heads} * 2 * kPageTokens * block.head_size;
    caches.layers.push_back({layout, arena.take<Bf16>(layout.pages * page)});
  }
  caches.table_stride = ceil_div(capacity.context, kPageTokens);
  caches.page_tables = arena.take<int>(std::int64_t{capacity.slots} * caches.table_stride);
  return caches;
}

Scratch place_scratch(const DeviceModel& model, const Capacity& capacity, Arena& arena) {
  const std::int64_t tokens = capacity.step_tokens;
  Scratch scratch;
  ResidualStream& stream = scratch.stream;
  stream.width = model.hidden_size;
  stream.stride = round_up(model.hidden_size, kTileColumns);
  stream.values = arena.take<float>(tokens * stream.stride);
  stream.normed = arena.take<Bf16>(tokens * stream.stride);
  stream.squares = arena.take<float>(tokens * stream.stride / kStripRows);
  place_attention(model, tokens, arena, scratch);
  place_feed_forward(model, tokens, arena, scratch);
  place_sampler(model, capacity, arena, scratch);
  return scratch;
}

}  // namespace moerun::gpu
