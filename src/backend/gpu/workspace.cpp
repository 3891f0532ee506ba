#include "backend/gpu/workspace.h"

#include <algorithm>

namespace moerun::gpu {
namespace {

// A step that returns more rows of logits computes them in turns.
constexpr int kLogitRowsAtOnce = 128;

void cover(std::int64_t& most, std::int64_t size) {
  most = std::max(most, size);
}

void place_mixers(const DeviceModel& model, const Capacity& capacity, Arena& arena, Scratch& out) {
  std::int64_t projected = 0;
  std::int64_t mixed = 0;
  std::int64_t head_size = 0;
  std::int64_t channels = 0;
  std::int64_t recurrent_heads = 0;
  std::int64_t raw = 0;
  for (const DeviceLayer& layer : model.layers) {
    cover(projected, layer.mixer.inputs.stride);
    cover(mixed, layer.mixer.output.columns());
    if (const auto* attention = std::get_if<AttentionBlock>(&layer.mixer.core)) {
      cover(head_size, attention->head_size);
    } else if (const auto* recurrence = std::get_if<Recurrence>(&layer.mixer.core)) {
      cover(channels, recurrence->convolution.channels);
      cover(recurrent_heads, recurrence->heads);
      cover(raw, recurrence->width());
    }
  }
  const std::int64_t tokens = capacity.step_tokens;
  out.rotations = arena.take<float2>(tokens * model.rope_pairs);
  out.projected = arena.take<float>(tokens * projected);
  out.queries = arena.take<Bf16>(tokens * mixed);
  out.mixed = arena.take<Bf16>(tokens * mixed);
  out.attention_partials = arena.take<float>((head_size + 4) * kHeadsOfBlock * kMaxSplitBlocks);
  out.convolved = arena.take<Bf16>(tokens * channels);
  out.chunk_weights =
      arena.take<ChunkWeights>((tokens / kScanChunkRows + capacity.slots) * recurrent_heads);
  out.raw = arena.take<float>(tokens * raw);
  out.mixed_squares = arena.take<float>(tokens * raw / kRowsOfSquare);
}

void place_feed_forwards(const DeviceModel& model, std::int64_t tokens, Arena& arena,
                         Scratch& out) {
  std::int64_t scores = 0;
  std::int64_t experts = 0;
  std::int64_t token_rows = 0;
  std::int64_t inner = 0;
  for (const DeviceLayer& layer : model.layers) {
    cover(scores, layer.feed_forward.router.stride);
    for (const ExpertStack& stack : layer.feed_forward.stacks) {
      cover(experts, stack.routing.stack_experts());
      cover(token_rows, stack.routing.token_rows);
      cover(inner, stack.routing.token_rows * stack.mlp.down.columns());
      out.expert_counts_size += stack.routing.stack_experts();
    }
  }
  out.scores = arena.take<float>(tokens * scores);
  out.routed.experts = arena.take<int>(tokens * token_rows);
  out.routed.weights = arena.take<float>(tokens * token_rows);
  out.routed.input_scales = arena.take<float>(tokens * token_rows);
  out.routed.by_expert = arena.take<int>(tokens * experts);
  out.expert_counts = arena.take<int>(out.expert_counts_size);
  out.distinct_experts = arena.take<unsigned long long>(1);
  out.inner = arena.take<Bf16>(tokens * inner);
  out.parts = arena.take<float>(tokens * token_rows * out.stream.stride);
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
  sampler.contenders = arena.take<Contender>(slots * most_contenders(model.vocab_size));
  sampler.last_sampled = arena.take<TokenId>(slots);
}

}  // namespace

Caches place_caches(const DeviceModel& model, const Capacity& capacity, Arena& arena) {
  Caches caches;
  const auto take_for_slots = [&]<class T>(T*& place, std::int64_t slot_size) {
    place = arena.take<T>(capacity.slots * slot_size);
    caches.slot_memory.push_back(
        {reinterpret_cast<std::uint8_t*>(place), slot_size * std::int64_t{sizeof(T)}});
  };
  for (const DeviceLayer& layer : model.layers) {
    Caches::Layer& cache = caches.layers.emplace_back();
    if (const auto* block = std::get_if<AttentionBlock>(&layer.mixer.core)) {
      const std::int64_t page = std::int64_t{block->kv_heads} * 2 * kPageTokens * block->head_size;
      cache.layout = layer_cache(block->window + block->chunk, capacity);
      if (cache.layout.ring_pages > 0) {
        take_for_slots(cache.pages, cache.layout.ring_pages * page);
      } else {
        cache.pages = arena.take<Bf16>(cache.layout.pages * page);
        caches.page_memory.push_back(
            {reinterpret_cast<std::uint8_t*>(cache.pages), page * std::int64_t{sizeof(Bf16)}});
      }
    } else if (const auto* recurrence = std::get_if<Recurrence>(&layer.mixer.core)) {
      take_for_slots(cache.history, kTaps * recurrence->convolution.channels);
      take_for_slots(cache.states, recurrence->width() * kStateSize);
    } else {
      take_for_slots(cache.history, kTaps * std::get<GatedConvolution>(layer.mixer.core).channels);
    }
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
  scratch.unread_stream = stream;
  for (ResidualStream* each : {&stream, &scratch.unread_stream}) {
    each->normed = arena.take<Bf16>(tokens * stream.stride);
    each->squares = arena.take<float>(tokens * stream.stride / kStripRows);
  }
  place_mixers(model, capacity, arena, scratch);
  place_feed_forwards(model, tokens, arena, scratch);
  place_sampler(model, capacity, arena, scratch);
  return scratch;
}

}  // namespace moerun::gpu
