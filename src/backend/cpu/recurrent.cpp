#include "backend/cpu/recurrent.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <utility>

#include "backend/routing.h"

namespace moerun::cpu {
namespace {

// So few that their keys and queries, and a strip of state, stay in the first-level cache.
constexpr int kChunkTokens = 16;

int padded(int size) {
  return round_up(size, kStateColumns);
}

float softplus(float x) {
  return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x)));
}

// e^-x, but zero where that would make the state subnormal, which is slow.
float share_kept(float x) {
  return x > 60 ? 0 : std::exp(-x);
}

void set_length(std::span<float> x, float length) {
  const float squares = std::transform_reduce(x.begin(), x.end(), x.begin(), 0.0F);
  const float factor = length / std::sqrt(squares + 1e-6F);
  for (float& value : x) {
    value *= factor;
  }
}

}  // namespace

// Consecutive tokens of a sequence. Each array has a row for each, padded with zeros.
struct RecurrentBlock::Chunk {
  Sequence sequence;
  float* projected = nullptr;  // The step's rows.
  int first_token = 0;
  int tokens = 0;
  std::vector<float> keys{};
  std::vector<float> queries{};
  std::vector<float> values{};
  std::vector<float> results{};

  [[nodiscard]] float* row(const Shape& shape, int token) const {
    return projected + (sequence.first_row + first_token + token) * shape.stride();
  }
};

template <class Source>
RecurrentBlock::RecurrentBlock(Norm norm, const Shape& shape, const Source& source,
                               const Capacity& capacity, Arena& arena, ThreadPool& pool)
    : norm_(std::move(norm)),
      shape_(shape),
      output_(source.output, arena, pool),
      decay_(source.decay),
      result_norm_(source.norm),
      convolution_(source.convolution, capacity, arena),
      states_(shape.heads * shape.state_size(), capacity, arena) {}

RecurrentBlock::RecurrentBlock(Norm norm, const Mamba2& source, const Capacity& capacity,
                               Arena& arena, ThreadPool& pool)
    : RecurrentBlock(std::move(norm), shape_of(source), source, capacity, arena, pool) {
  inputs_.emplace_back(source.input, arena, pool);
  skip_ = source.skip;
}

RecurrentBlock::RecurrentBlock(Norm norm, const DeltaRule& source, const Capacity& capacity,
                               Arena& arena, ThreadPool& pool)
    : RecurrentBlock(std::move(norm), shape_of(source), source, capacity, arena, pool) {
  for (const Linear* input : {&source.z, &source.qkv, &source.a, &source.b}) {
    inputs_.emplace_back(*input, arena, pool);
  }
}

RecurrentBlock::Shape RecurrentBlock::shape_of(const Mamba2& source) {
  return {false, source.heads, source.groups, source.state_size, source.head_size};
}

RecurrentBlock::Shape RecurrentBlock::shape_of(const DeltaRule& source) {
  return {true, source.heads, source.key_heads, source.key_size, source.value_size};
}

MixerNeed RecurrentBlock::need(const Mamba2& source, const Capacity& capacity) {
  return need(shape_of(source), source.convolution, capacity);
}

MixerNeed RecurrentBlock::need(const DeltaRule& source, const Capacity& capacity) {
  return need(shape_of(source), source.convolution, capacity);
}

MixerNeed RecurrentBlock::need(const Shape& shape, const Convolution& convolution,
                               const Capacity& capacity) {
  const std::int64_t tokens = capacity.step_tokens;
  const std::int64_t states = shape.state_size() * shape.heads * capacity.slots;
  return {{tokens * shape.width(), tokens * shape.stride()},
          states * bytes_of(FloatType::f32) + SlotConvolution::bytes(convolution, capacity)};
}

void RecurrentBlock::copy_slot(int from, int to) {
  convolution_.copy_slot(from, to);
  states_.copy(from, to);
}

void RecurrentBlock::run(const Machine& machine, std::span<const TokenPlace> places,
                         const Residual& residual, Scratch& scratch) {
  const std::vector<Batch> batches = dense_batches(machine, residual.rows);
  residual.project_normalized(machine, norm_, scratch.normalized, inputs_,
                              {scratch.floats, shape_.stride()});

  const std::vector<Sequence> sequences = sequences_of(places);
  const int heads = shape_.heads;
  const int group = heads / shape_.key_heads;
  machine.for_ranges(std::ssize(sequences) * heads, [&](std::int64_t first, std::int64_t last) {
    while (first < last) {
      const std::int64_t end = std::min(last, (first / group + 1) * group);
      scan(machine.kernels, sequences[first / heads], static_cast<int>(first % heads),
           static_cast<int>(end - first), scratch.floats);
      first = end;
    }
  });

  scratch.inner.prepare_for({&output_});
  machine.for_ranges(residual.rows, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t row = first; row < last; ++row) {
      const std::span results(scratch.floats + row * shape_.stride(), shape_.width());
      if (!shape_.delta_rule) {
        normalize(result_norm_, results.data(), results.data());
      }
      scratch.inner.store(machine.kernels, row, 0, results);
    }
    for (const Sequence& sequence : sequences) {
      if (first <= sequence.first_row && sequence.first_row < last) {
        convolution_.remember(convolution_rows(scratch.floats), sequence, 0,
                              convolution_.channels());
      }
    }
  });
  project(machine, {{output_, residual.destination()}}, scratch.inner, batches);
}

void RecurrentBlock::scan(const Kernels& kernels, const Sequence& sequence, int first_head,
                          int heads, float* projected) {
  if (sequence.position == 0) {
    std::fill_n(states_.at(sequence.slot) + first_head * shape_.state_size(),
                heads * shape_.state_size(), 0.0F);
  }
  const std::size_t rows = std::min(kChunkTokens, sequence.tokens);
  Chunk chunk{sequence, projected};
  chunk.keys.resize(rows * padded(shape_.key_size));
  chunk.queries.resize(chunk.keys.size());
  chunk.values.resize(rows * padded(shape_.value_size));
  chunk.results.resize(chunk.values.size());
  for (; chunk.first_token < sequence.tokens; chunk.first_token += kChunkTokens) {
    chunk.tokens = std::min(kChunkTokens, sequence.tokens - chunk.first_token);
    read_keys(kernels, first_head / (shape_.heads / shape_.key_heads), chunk);
    for (int head = first_head; head < first_head + heads; ++head) {
      convolve(kernels, chunk, shape_.first_value() + head * shape_.value_size, shape_.value_size,
               chunk.values.data());
      advance_head(kernels, head, chunk);
      write_head(kernels, head, chunk);
    }
  }
}

void RecurrentBlock::convolve(const Kernels& kernels, const Chunk& chunk, int first_channel,
                              int channels, float* out) const {
  const std::size_t stride = padded(channels);
  for (int token = 0; token < chunk.tokens; ++token) {
    convolution_.apply(kernels, convolution_rows(chunk.projected), chunk.sequence,
                       chunk.first_token + token, first_channel,
                       std::span(out + token * stride, channels));
  }
  kernels.silu({out, chunk.tokens * stride});
}

void RecurrentBlock::read_keys(const Kernels& kernels, int key_head, Chunk& chunk) const {
  const int size = shape_.key_size;
  convolve(kernels, chunk, shape_.first_key() + key_head * size, size, chunk.keys.data());
  convolve(kernels, chunk, shape_.first_query() + key_head * size, size, chunk.queries.data());
  if (!shape_.delta_rule) {
    return;
  }
  for (int token = 0; token < chunk.tokens; ++token) {
    set_length(std::span(&chunk.keys[token * padded(size)], size), 1);
    set_length(std::span(&chunk.queries[token * padded(size)], size),
               1 / std::sqrt(static_cast<float>(size)));
  }
}

void RecurrentBlock::advance_head(const Kernels& kernels, int head, Chunk& chunk) {
  std::array<float, kChunkTokens> kept{};
  std::array<float, kChunkTokens> strengths{};
  for (int token = 0; token < chunk.tokens; ++token) {
    const float* const a = chunk.row(shape_, token) + shape_.first_a() + head;
    const float step = softplus(*a + decay_.bias[head]);
    kept[token] = share_kept(decay_.rate[head] * step);
    strengths[token] = shape_.delta_rule ? logistic(a[shape_.heads]) : step;
  }
  float* const state = states_.at(chunk.sequence.slot) + head * shape_.state_size();
  for (int column = 0; column < shape_.value_size; column += kStateColumns) {
    for (int token = 0; token < chunk.tokens; ++token) {
      const int key = token * padded(shape_.key_size);
      const int value = token * padded(shape_.value_size) + column;
      kernels.advance_state({.state = state + column * shape_.key_size,
                             .key_size = shape_.key_size,
                             .key = &chunk.keys[key],
                             .query = &chunk.queries[key],
                             .values = &chunk.values[value],
                             .kept = kept[token],
                             .strength = strengths[token],
                             .corrects = shape_.delta_rule,
                             .results = &chunk.results[value]});
    }
  }
}

void RecurrentBlock::write_head(const Kernels& kernels, int head, Chunk& chunk) const {
  const int size = shape_.value_size;
  for (int token = 0; token < chunk.tokens; ++token) {
    const std::span values(&chunk.values[token * padded(size)], padded(size));
    float* const results = &chunk.results[token * padded(size)];
    if (shape_.delta_rule) {
      normalize(result_norm_, results, results);
    } else {
      Destination{results, 0, skip_[head], true}.write(0, 0, values);
    }
    // The values are spent, so their padded row can hold the gate.
    float* const z = chunk.row(shape_, token) + head * size;
    std::copy_n(z, size, values.begin());
    kernels.activate({}, values, results);
    std::copy_n(values.begin(), size, z);
    std::ranges::fill(values.subspan(size), 0.0F);
  }
}

}  // namespace moerun::cpu
