#include "backend/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "backend/backend.h"
#include "backend/cpu/routing.h"
#include "backend/host_cache_codes.h"

namespace moerun::cpu {
namespace {

constexpr int kTaskQueries = 48;  // Their scores and sums stay in the first-level cache.
constexpr int kMostSplits = 16;
constexpr int kFewestSplitPages = 2;
constexpr int kFewestMergedValues = 8 * kBlockColumns;

// In the order of their results in a token's row.
std::vector<const Linear*> inputs_of(const Attention& source) {
  std::vector<const Linear*> inputs{&source.query, &source.key};
  if (source.value.weight) {
    inputs.push_back(&source.value);
  }
  if (source.indexer) {
    inputs.insert(inputs.end(), {&source.indexer->query, &source.indexer->key});
  }
  if (source.gate) {
    inputs.push_back(&*source.gate);
  }
  return inputs;
}

int projected_width(const Attention& source) {
  int width = 0;
  for (const Linear* input : inputs_of(source)) {
    width += input->weight->rows();
  }
  return width;
}

}  // namespace

AttentionBlock::AttentionBlock(Norm norm, const Attention& source, const Loading& loading)
    : norm_(std::move(norm)),
      heads_(source.heads),
      kv_heads_(source.kv_heads),
      head_size_(source.head_size),
      window_(source.window),
      segment_(source.segment),
      first_seen_(source.first_seen),
      first_pair_(source.rope ? loading.ropes.first_pair_of(source.rope) : -1),
      gated_(source.gate.has_value()),
      keys_are_values_(!source.value.weight),
      norms_span_heads_(source.norms_span_heads()),
      projected_width_(projected_width(source)),
      scale_(source.scale),
      temperature_(source.temperature),
      temperature_period_(source.temperature_period),
      query_norm_(source.query_norm),
      key_norm_(source.key_norm),
      value_norm_(source.value_norm),
      sinks_(source.sinks),
      output_(source.output, loading.arena, loading.pool),
      cache_(source, loading.capacity, loading.arena) {
  for (const Linear* input : inputs_of(source)) {
    inputs_.emplace_back(*input, loading.arena, loading.pool);
  }
  if (source.indexer) {
    indexer_.emplace(*source.indexer, loading);
  }
}

OperationNeed AttentionBlock::need(const Attention& source, const Capacity& capacity) {
  const std::int64_t tokens = capacity.step_tokens;
  const std::int64_t split_tokens = std::min<std::int64_t>(tokens, capacity.slots + kMaxStepDrafts);
  const std::int64_t parts = tokens + split_tokens * kMostSplits;
  const int width = source.heads * source.head_size;
  const OperationNeed indexer =
      source.indexer ? PackedIndexer::need(*source.indexer, capacity) : OperationNeed{};
  return {{tokens * width,
           tokens * projected_width(source) + std::max(parts * width, indexer.scratch.floats)},
          KeyValueCache::bytes(source, capacity) + indexer.cache_bytes};
}

void AttentionBlock::copy_slot(int from, int to) {
  cache_.copy_ring(from, to);
  if (indexer_) {
    indexer_->copy_slot(from, to);
  }
}

void AttentionBlock::copy_page(int from, int to) {
  cache_.copy_page(from, to);
  if (indexer_) {
    indexer_->copy_page(from, to);
  }
}

// The projections stay at the start of the scratch.
void AttentionBlock::fill_cache(const Pass& pass) {
  const Machine& machine = pass.machine;
  const Residual& residual = pass.residual;
  Scratch& scratch = pass.scratch;
  const std::span<const TokenPlace> places = pass.places;
  const std::int64_t stride = projected_width_;
  float* const queries = scratch.floats;
  residual.project_normalized(machine, norm_, scratch.normalized, inputs_, {queries, stride});
  if (norms_span_heads_) {
    machine.for_ranges(residual.rows, [&](std::int64_t first, std::int64_t last) {
      for (float* row = queries + first * stride; row < queries + last * stride; row += stride) {
        float* const keys = row + heads_ * head_size_;
        normalize(query_norm_.value(), row, row);
        normalize(key_norm_.value(), keys, keys);
      }
    });
  }
  // Head by head, since neighbouring positions share the lines of the cache.
  machine.for_ranges(residual.rows * kv_heads_, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t index = first; index < last; ++index) {
      const std::int64_t token = index % residual.rows;
      prepare(places[token], static_cast<int>(index / residual.rows), queries + token * stride);
    }
  });
}

void AttentionBlock::run(const Pass& pass) {
  fill_cache(pass);
  const Machine& machine = pass.machine;
  const Residual& residual = pass.residual;
  Scratch& scratch = pass.scratch;
  const std::span<const TokenPlace> places = pass.places;
  const std::int64_t stride = projected_width_;
  float* const queries = scratch.floats;
  float* const spare = queries + residual.rows * stride;
  const int indexer_column = (heads_ + (keys_are_values_ ? 1 : 2) * kv_heads_) * head_size_;
  const Residual indexed{queries + indexer_column, residual.rows, projected_width_};
  const Plan work =
      plan(places, indexer_ ? indexer_->choose(pass, indexed, spare) : std::vector<Choice>{});
  Parts parts{std::vector<RunningSoftmax>(std::int64_t{work.first_parts.back()} * heads_), spare};
  // Later tokens see more, so they start first; a head's tasks are together, to share its cache.
  const std::int64_t tasks = std::ssize(work.tasks);
  machine.pool.parallel_for(tasks * kv_heads_, [&](std::int64_t index, int) {
    const Task& task = work.tasks[tasks - 1 - index % tasks];
    attend(pass, work, task, static_cast<int>(index / tasks), queries + task.first_token * stride,
           parts);
  });

  finish(machine, work, parts, queries, scratch.inner);
  project(machine, {{output_, residual.destination()}}, scratch.inner,
          dense_batches(machine, residual.rows));
}

void AttentionBlock::finish(const Machine& machine, const Plan& work, const Parts& parts,
                            const float* projected, Inputs& inner) const {
  // A piece is a few heads of a token that fill whole blocks.
  const int width = heads_ * head_size_;
  const int piece_size = std::lcm(head_size_, kFewestMergedValues);
  const int pieces = ceil_div(width, piece_size);
  const std::int64_t tokens = std::ssize(work.first_parts) - 1;
  inner.prepare_for({&output_});
  machine.for_ranges(tokens * pieces, [&](std::int64_t first, std::int64_t last) {
    std::vector<float> values(std::min(piece_size, width));
    for (std::int64_t index = first; index < last; ++index) {
      const std::int64_t token = index / pieces;
      const int column = static_cast<int>(index % pieces) * piece_size;
      const std::span merged(values.data(), std::min(piece_size, width - column));
      merge(parts, work.first_parts[token], work.first_parts[token + 1], column / head_size_,
            merged);
      if (gated_) {
        const float* const gates = projected + (token + 1) * projected_width_ - width + column;
        std::transform(merged.begin(), merged.end(), gates, merged.begin(),
                       [](float value, float gate) { return value * logistic(gate); });
      }
      inner.store(machine.kernels, token, column, merged);
    }
  });
}

int AttentionBlock::first_visible(int position) const {
  if (segment_ > 0) {
    return position - position % segment_;
  }
  return window_ > 0 ? std::max(0, position + 1 - window_) : std::min(first_seen_, position);
}

AttentionBlock::Plan AttentionBlock::plan(std::span<const TokenPlace> places,
                                          std::vector<Choice> choices) const {
  const int most_tokens = std::max(1, kTaskQueries / (heads_ / kv_heads_));
  const int count = static_cast<int>(places.size());
  const auto continues = [&](int token) {
    return token > 0 && token < count && places[token].view.slot == places[token - 1].view.slot;
  };
  Plan work{{}, {0}, std::move(choices)};
  // A token that sees a choice of its own has a task of its own.
  const auto sees_all = [&](int token) {
    return work.last_visible(places, token) == places[token].position;
  };
  const auto pages_seen = [&](int token) {
    return std::pair(first_visible(places[token].position) / kPageTokens,
                     work.last_visible(places, token) / kPageTokens);
  };
  for (int token = 0; token < count;) {
    // Decoding has too few tokens for the threads, so its pages are split. A token among drafts
    // gets the splits that it would get alone, and with them the same sums.
    const bool decodes = continues(token + 1) ? places[token + 1].is_draft
                                              : places[token].is_draft || !continues(token);
    int tokens = 1;
    while (tokens < most_tokens && continues(token + tokens) && sees_all(token + tokens) &&
           (!decodes || pages_seen(token + tokens) == pages_seen(token))) {
      ++tokens;
    }
    const int first = first_visible(places[token].position);
    const int last = work.last_visible(places, token) + tokens;
    const int first_page = first / kPageTokens;
    const int pages = ceil_div(last, kPageTokens) - first_page;
    const int splits = decodes ? std::clamp(pages / kFewestSplitPages, 1, kMostSplits) : 1;
    const int first_part = work.first_parts.back();
    const auto bound = [&](int split) {
      return std::clamp((first_page + pages * split / splits) * kPageTokens, first, last);
    };
    for (int split = 0; split < splits; ++split) {
      work.tasks.push_back({token, tokens, bound(split), bound(split + 1), split});
    }
    for (int index = 1; index <= tokens; ++index) {
      work.first_parts.push_back(first_part + index * splits);
    }
    token += tokens;
  }
  return work;
}

void AttentionBlock::prepare(const TokenPlace& place, int kv_head, float* projected) {
  const auto adjust = [&](const std::optional<Norm>& norm, float scale, float* head) {
    if (norm && !norms_span_heads_) {
      normalize(*norm, head, head);
    }
    if (first_pair_ >= 0) {
      turn(place.turns + 2 * first_pair_, head_size_, scale, head);
    } else {
      std::transform(head, head + head_size_, head, [scale](float value) { return value * scale; });
    }
    if (cache_.is_coded()) {
      spread_head({head, static_cast<std::size_t>(head_size_)});
    }
  };
  const int periods = (place.position + 1) / temperature_period_;
  const float query_scale = scale_ * (1 + temperature_ * std::log1p(static_cast<float>(periods)));
  const int group = heads_ / kv_heads_;
  for (int head = kv_head * group; head < (kv_head + 1) * group; ++head) {
    adjust(query_norm_, query_scale, projected + head * head_size_);
  }
  float* const key = projected + (heads_ + kv_head) * head_size_;
  std::vector<float> copy(key, key + (keys_are_values_ ? head_size_ : 0));
  float* const value = keys_are_values_ ? copy.data() : key + kv_heads_ * head_size_;
  if (value_norm_) {
    normalize(*value_norm_, value, value);
  }
  if (cache_.is_coded()) {
    spread_groups({value, static_cast<std::size_t>(head_size_)});
  }
  adjust(key_norm_, 1, key);
  const std::span<const float> queries(projected + kv_head * group * head_size_,
                                       group * head_size_);
  cache_.store(place.view, place.position, kv_head, key, value, queries);
}

void AttentionBlock::attend(const Pass& pass, const Plan& work, const Task& task, int kv_head,
                            const float* projected, Parts& parts) const {
  const Kernels& kernels = pass.machine.kernels;
  const CacheView& view = pass.places[task.first_token].view;
  const int first_end = work.last_visible(pass.places, task.first_token) + 1;
  std::vector<std::uint16_t> gathered;
  constexpr float kMasked = -std::numeric_limits<float>::infinity();
  const int group = heads_ / kv_heads_;
  const std::int64_t count = task.tokens * group;  // Of queries, token by token.
  const std::int64_t width = round_up(head_size_, kPanelRows);
  std::vector<float> scores(count * kPageTokens);
  std::vector<float> sums(count * width);
  std::vector<RunningSoftmax> softmaxes(count);
  std::vector<const float*> queries(count);
  std::vector<const float*> weights(count);
  for (std::int64_t query = 0; query < count; ++query) {
    const std::int64_t head = kv_head * group + query % group;
    queries[query] = projected + query / group * projected_width_ + head * head_size_;
    weights[query] = &scores[query * kPageTokens];
  }

  for (int page = task.first_position / kPageTokens; page * kPageTokens < task.last_position;
       ++page) {
    const auto in_page = [page](int position) {
      return std::clamp(position - page * kPageTokens, 0, kPageTokens);
    };
    const int first = in_page(task.first_position);
    const int last = in_page(task.last_position);
    // The order matters only where some token sees but a part of the page.
    const KeyValueCache::Page cached =
        indexer_ ? cache_.gather(view, work.choices[task.first_token + task.tokens - 1], page,
                                 kv_head, in_page(first_end) == kPageTokens, gathered)
                 : cache_.page(view, page, kv_head, gathered);
    std::ranges::fill(scores, 0.0F);
    for (int start = first - first % kPanelRows; start < last; start += kPanelRows) {
      kernels.multiply_floats({cached.keys(start), KeyValueCache::kFormat, 0, head_size_, queries,
                               &scores[start], kPageTokens});
    }
    for (int token = 0; token < task.tokens; ++token) {
      const int position = first_end - 1 + token;
      for (std::int64_t query = token * group; query < (token + 1) * group; ++query) {
        const std::span<float, kPageTokens> row(&scores[query * kPageTokens], kPageTokens);
        std::ranges::fill(row.first(in_page(first_visible(position))), kMasked);
        std::ranges::fill(row.subspan(in_page(position + 1)), kMasked);
        kernels.absorb_scores(row, softmaxes[query], std::span(sums).subspan(query * width, width));
      }
    }
    // Positions outside the task's range are not read: they may hold another sequence's NaNs.
    for (int element = 0; element < head_size_; element += kPanelRows) {
      kernels.multiply_floats({cached.values(element), KeyValueCache::kFormat, first, last, weights,
                               &sums[element], width});
    }
  }

  for (std::int64_t query = 0; query < count; ++query) {
    const std::int64_t part = work.first_parts[task.first_token + query / group] + task.split;
    const std::int64_t index = part * heads_ + kv_head * group + query % group;
    parts.softmaxes[index] = softmaxes[query];
    std::copy_n(&sums[query * width], head_size_, parts.sums + index * head_size_);
  }
}

void AttentionBlock::merge(const Parts& parts, int first_part, int last_part, int first_head,
                           std::span<float> out) const {
  std::ranges::fill(out, 0.0F);
  const std::int64_t end = std::int64_t{last_part} * heads_;
  for (int head = first_head; head < first_head + std::ssize(out) / head_size_; ++head) {
    const std::int64_t begin = std::int64_t{first_part} * heads_ + head;
    RunningSoftmax all = sinks_.empty() ? RunningSoftmax{} : RunningSoftmax{sinks_[head], 1};
    for (std::int64_t index = begin; index < end; index += heads_) {
      const RunningSoftmax& part = parts.softmaxes[index];
      const float largest = std::max(all.largest, part.largest);
      all = {largest, all.total * std::exp(all.largest - largest) +
                          part.total * std::exp(part.largest - largest)};
    }
    for (std::int64_t index = begin; index < end; index += heads_) {
      const float share = std::exp(parts.softmaxes[index].largest - all.largest) / all.total;
      const std::span sums(parts.sums + index * head_size_, head_size_);
      Destination{out.data(), head_size_, share, true}.write(head - first_head, 0, sums);
    }
    if (cache_.is_coded()) {
      spread_groups(out.subspan(std::int64_t{head - first_head} * head_size_, head_size_));
    }
  }
}

template <>
std::unique_ptr<PackedOperation> pack(const Norm& norm, const Attention& source,
                                      const Loading& loading) {
  return std::make_unique<AttentionBlock>(norm, source, loading);
}

template <>
OperationNeed need_of(const Attention& source, const Capacity& capacity) {
  return AttentionBlock::need(source, capacity);
}

}  // namespace moerun::cpu
