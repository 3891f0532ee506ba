#include "backend/cpu/recurrent.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "backend/cpu/routing.h"

namespace moerun::cpu {
namespace {

// So few that their keys and queries, and a strip of state, stay in the first-level cache.
constexpr int kLegTokens = 16;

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
struct RecurrentBlock::Leg {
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

// A head's stored matrix is the one before the drafts of its last step. This has their updates, so
// that the next step can apply those that were kept.
class RecurrentBlock::DraftLog {
 public:
  DraftLog(const Shape& shape, float* state)
      : shape_(shape),
        state_(state),
        entries_(state + shape.state_size()),
        header_(entries_ + kMaxRewind * shape.entry_size()) {}

  // Brings the matrix to where the sequence starts, and expects its drafts.
  void begin_step(const Kernels& kernels, const Sequence& sequence) const {
    Header last;
    std::memcpy(static_cast<void*>(&last), header_, sizeof last);
    const int kept = std::clamp(sequence.position - last.position, 0, last.drafts);
    std::array<float, kStateColumns> unread{};
    for (int column = 0; column < shape_.value_size; column += kStateColumns) {
      for (int draft = 0; draft < kept; ++draft) {
        const float* const entry = entries_ + draft * shape_.entry_size();
        const float* const key = entry + 2;
        kernels.advance_state({.state = state_ + column * shape_.key_size,
                               .key_size = shape_.key_size,
                               .key = key,
                               .query = key,
                               .values = key + shape_.key_size + column,
                               .kept = entry[0],
                               .strength = entry[1],
                               .corrects = shape_.delta_rule,
                               .results = unread.data()});
      }
    }
    const Header next{sequence.position + sequence.tokens - sequence.drafts, sequence.drafts};
    std::memcpy(header_, &next, sizeof next);
  }

  // `update` is that of the head's first strip.
  void write(int draft, const StateUpdate& update) const {
    float* const entry = entries_ + draft * shape_.entry_size();
    entry[0] = update.kept;
    entry[1] = update.strength;
    std::copy_n(update.values, padded(shape_.value_size),
                std::copy_n(update.key, shape_.key_size, entry + 2));
  }

 private:
  struct Header {
    int position = 0;  // Of the first draft.
    int drafts = 0;
  };

  const Shape& shape_;
  float* state_;
  float* entries_;
  float* header_;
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
      states_(shape.heads * shape.head_floats(), capacity, arena) {}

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
  gate_curve_ = source.gate_curve;
}

RecurrentBlock::Shape RecurrentBlock::shape_of(const Mamba2& source) {
  return {false, source.heads, source.groups, source.state_size, source.head_size};
}

RecurrentBlock::Shape RecurrentBlock::shape_of(const DeltaRule& source) {
  return {
      true, source.heads, source.key_heads, source.key_size, source.value_size, source.cycles_keys};
}

OperationNeed RecurrentBlock::need(const Mamba2& source, const Capacity& capacity) {
  return need(shape_of(source), source.convolution, capacity);
}

OperationNeed RecurrentBlock::need(const DeltaRule& source, const Capacity& capacity) {
  return need(shape_of(source), source.convolution, capacity);
}

OperationNeed RecurrentBlock::need(const Shape& shape, const Convolution& convolution,
                                   const Capacity& capacity) {
  const std::int64_t tokens = capacity.step_tokens;
  const std::int64_t states = shape.head_floats() * shape.heads * capacity.slots;
  return {{tokens * shape.width(), tokens * shape.stride()},
          states * bytes_of(FloatType::f32) + SlotConvolution::bytes(convolution, capacity)};
}

void RecurrentBlock::copy_slot(int from, int to) {
  convolution_.copy_slot(from, to);
  states_.copy(from, to);
}

void RecurrentBlock::run(const Pass& pass) {
  const Machine& machine = pass.machine;
  const Residual& residual = pass.residual;
  Scratch& scratch = pass.scratch;
  const std::span<const TokenPlace> places = pass.places;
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
  for (int place = first_head; place < first_head + heads; ++place) {
    float* const state = state_of(sequence, shape_.head_at(place));
    if (sequence.position == 0) {
      std::fill_n(state, shape_.head_floats(), 0.0F);
    }
    DraftLog(shape_, state).begin_step(kernels, sequence);
  }
  const std::size_t rows = std::min(kLegTokens, sequence.tokens);
  Leg leg{sequence, projected};
  leg.keys.resize(rows * padded(shape_.key_size));
  leg.queries.resize(leg.keys.size());
  leg.values.resize(rows * padded(shape_.value_size));
  leg.results.resize(leg.values.size());
  for (; leg.first_token < sequence.tokens; leg.first_token += kLegTokens) {
    leg.tokens = std::min(kLegTokens, sequence.tokens - leg.first_token);
    read_keys(kernels, first_head / (shape_.heads / shape_.key_heads), leg);
    for (int place = first_head; place < first_head + heads; ++place) {
      const int head = shape_.head_at(place);
      convolve(kernels, leg, shape_.first_value() + head * shape_.value_size, shape_.value_size,
               leg.values.data());
      advance_head(kernels, head, leg);
      write_head(kernels, head, leg);
    }
  }
}

void RecurrentBlock::convolve(const Kernels& kernels, const Leg& leg, int first_channel,
                              int channels, float* out) const {
  const std::size_t stride = padded(channels);
  for (int token = 0; token < leg.tokens; ++token) {
    convolution_.apply(kernels, convolution_rows(leg.projected), leg.sequence,
                       leg.first_token + token, first_channel,
                       std::span(out + token * stride, channels));
  }
  kernels.silu({out, leg.tokens * stride});
}

void RecurrentBlock::read_keys(const Kernels& kernels, int key_head, Leg& leg) const {
  const int size = shape_.key_size;
  convolve(kernels, leg, shape_.first_key() + key_head * size, size, leg.keys.data());
  convolve(kernels, leg, shape_.first_query() + key_head * size, size, leg.queries.data());
  if (!shape_.delta_rule) {
    return;
  }
  for (int token = 0; token < leg.tokens; ++token) {
    set_length(std::span(&leg.keys[token * padded(size)], size), 1);
    set_length(std::span(&leg.queries[token * padded(size)], size),
               1 / std::sqrt(static_cast<float>(size)));
  }
}

void RecurrentBlock::advance_head(const Kernels& kernels, int head, Leg& leg) {
  std::array<float, kLegTokens> kept{};
  std::array<float, kLegTokens> strengths{};
  for (int token = 0; token < leg.tokens; ++token) {
    const float* const a = leg.row(shape_, token) + shape_.first_a() + head;
    const float step = softplus(*a + decay_.bias[head]);
    kept[token] = share_kept(decay_.rate[head] * step);
    strengths[token] = shape_.delta_rule ? logistic(a[shape_.heads]) : step;
  }
  float* const state = state_of(leg.sequence, head);
  const int first_draft = leg.sequence.tokens - leg.sequence.drafts;
  std::vector<float> copy;  // Of a strip, for drafts to change. They all lie in the first leg.
  for (int column = 0; column < shape_.value_size; column += kStateColumns) {
    float* strip = state + column * shape_.key_size;
    for (int token = 0; token < leg.tokens; ++token) {
      const int draft = leg.first_token + token - first_draft;
      if (draft == 0) {
        copy.assign(strip, strip + kStateColumns * shape_.key_size);
        strip = copy.data();
      }
      const int key = token * padded(shape_.key_size);
      const int value = token * padded(shape_.value_size) + column;
      const StateUpdate update{.state = strip,
                               .key_size = shape_.key_size,
                               .key = &leg.keys[key],
                               .query = &leg.queries[key],
                               .values = &leg.values[value],
                               .kept = kept[token],
                               .strength = strengths[token],
                               .corrects = shape_.delta_rule,
                               .results = &leg.results[value]};
      if (draft >= 0 && column == 0) {
        DraftLog(shape_, state).write(draft, update);
      }
      kernels.advance_state(update);
    }
  }
}

void RecurrentBlock::write_head(const Kernels& kernels, int head, Leg& leg) const {
  const int size = shape_.value_size;
  for (int token = 0; token < leg.tokens; ++token) {
    const std::span values(&leg.values[token * padded(size)], padded(size));
    float* const results = &leg.results[token * padded(size)];
    if (shape_.delta_rule) {
      normalize(result_norm_, results, results);
    } else {
      Destination{results, 0, skip_[head], true}.write(0, 0, values);
    }
    // The values are spent, so their padded row can hold the gate.
    float* const z = leg.row(shape_, token) + head * size;
    std::copy_n(z, size, values.begin());
    kernels.activate({.curve = gate_curve_}, values, results);
    std::copy_n(values.begin(), size, z);
    std::ranges::fill(values.subspan(size), 0.0F);
  }
}

template <>
std::unique_ptr<PackedOperation> pack(const Norm& norm, const Mamba2& source,
                                      const Loading& loading) {
  return std::make_unique<RecurrentBlock>(norm, source, loading.capacity, loading.arena,
                                          loading.pool);
}

template <>
OperationNeed need_of(const Mamba2& source, const Capacity& capacity) {
  return RecurrentBlock::need(source, capacity);
}

template <>
std::unique_ptr<PackedOperation> pack(const Norm& norm, const DeltaRule& source,
                                      const Loading& loading) {
  return std::make_unique<RecurrentBlock>(norm, source, loading.capacity, loading.arena,
                                          loading.pool);
}

template <>
OperationNeed need_of(const DeltaRule& source, const Capacity& capacity) {
  return RecurrentBlock::need(source, capacity);
}

}  // namespace moerun::cpu
