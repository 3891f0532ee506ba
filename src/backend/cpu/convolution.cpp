#include "backend/cpu/convolution.h"

#include <functional>
#include <utility>

namespace moerun::cpu {
namespace {

std::int64_t history_size(const Convolution& source) {
  return std::int64_t{source.width - 1} * source.channels();
}

}  // namespace

std::vector<Sequence> sequences_of(std::span<const TokenPlace> places) {
  std::vector<Sequence> sequences;
  for (int row = 0; row < std::ssize(places); ++row) {
    if (sequences.empty() || sequences.back().slot != places[row].view.slot) {
      sequences.push_back({places[row].view.slot, places[row].position, row, 0});
    }
    ++sequences.back().tokens;
  }
  return sequences;
}

SlotConvolution::SlotConvolution(const Convolution& source, const Capacity& capacity, Arena& arena)
    : width_(source.width),
      taps_(source.taps.size()),
      bias_(source.bias),
      zeros_(source.channels()),
      history_(history_size(source), capacity, arena) {
  bias_.resize(source.channels());
  for (std::size_t index = 0; index < taps_.size(); ++index) {
    taps_[index % width_ * channels() + index / width_] = source.taps[index];
  }
}

std::int64_t SlotConvolution::bytes(const Convolution& source, const Capacity& capacity) {
  return history_size(source) * capacity.slots * bytes_of(FloatType::f32);
}

const float* SlotConvolution::input(const Rows& rows, const Sequence& sequence, int token) const {
  if (token >= 0) {
    return rows.values + (sequence.first_row + token) * rows.stride;
  }
  if (sequence.position + token < 0) {
    return zeros_.data();
  }
  return history_.at(sequence.slot) + (width_ - 1 + token) * channels();
}

void SlotConvolution::apply(const Kernels& kernels, const Rows& rows, const Sequence& sequence,
                            int token, int first_channel, std::span<float> out) const {
  std::copy_n(&bias_[first_channel], out.size(), out.begin());
  for (int tap = 0; tap < width_; ++tap) {
    kernels.multiply_add(&taps_[tap * channels() + first_channel],
                         input(rows, sequence, token + 1 - width_ + tap) + first_channel, out);
  }
}

void SlotConvolution::remember(const Rows& rows, const Sequence& sequence, int first_channel,
                               int count) {
  for (int index = 0; index < width_ - 1; ++index) {
    std::copy_n(input(rows, sequence, sequence.tokens + 1 - width_ + index) + first_channel, count,
                history_.at(sequence.slot) + index * channels() + first_channel);
  }
}

ShortConvolutionBlock::ShortConvolutionBlock(Norm norm, const ShortConvolution& source,
                                             const Capacity& capacity, Arena& arena,
                                             ThreadPool& pool)
    : norm_(std::move(norm)),
      input_(source.input, arena, pool),
      output_(source.output, arena, pool),
      convolution_(source.convolution, capacity, arena) {}

OperationNeed ShortConvolutionBlock::need(const ShortConvolution& source,
                                          const Capacity& capacity) {
  const std::int64_t values = std::int64_t{capacity.step_tokens} * source.convolution.channels();
  return {{values, 3 * values}, SlotConvolution::bytes(source.convolution, capacity)};
}

void ShortConvolutionBlock::run(const Pass& pass) {
  const Machine& machine = pass.machine;
  const Residual& residual = pass.residual;
  Scratch& scratch = pass.scratch;
  const std::span<const TokenPlace> places = pass.places;
  constexpr int kTaskChannels = 4 * kBlockColumns;
  const std::vector<Batch> batches = dense_batches(machine, residual.rows);
  const int channels = convolution_.channels();
  residual.project_normalized(machine, norm_, scratch.normalized, {&input_, 1},
                              {scratch.floats, input_.weight->rows()});

  const std::vector<Sequence> sequences = sequences_of(places);
  const int tasks = ceil_div(channels, kTaskChannels);  // Of each sequence.
  scratch.inner.prepare_for({&output_});
  machine.pool.parallel_for(std::ssize(sequences) * tasks, [&](std::int64_t task, int) {
    const int first = static_cast<int>(task % tasks) * kTaskChannels;
    mix(machine.kernels, sequences[task / tasks], first, std::min(kTaskChannels, channels - first),
        scratch);
  });
  project(machine, {{output_, residual.destination()}}, scratch.inner, batches);
}

void ShortConvolutionBlock::mix(const Kernels& kernels, const Sequence& sequence, int first_channel,
                                int count, Scratch& scratch) {
  const int channels = convolution_.channels();
  const SlotConvolution::Rows products{scratch.floats, input_.weight->rows()};
  std::vector<float> results(count);
  for (int token = 0; token < sequence.tokens; ++token) {
    const std::int64_t row = sequence.first_row + token;
    float* const b = scratch.floats + row * products.stride + first_channel;
    std::transform(b, b + count, b + 2 * channels, b, std::multiplies());
    convolution_.apply(kernels, products, sequence, token, first_channel, results);
    std::transform(results.begin(), results.end(), b + channels, results.begin(),
                   std::multiplies());
    scratch.inner.store(kernels, row, first_channel, results);
  }
  convolution_.remember(products, sequence, first_channel, count);
}

template <>
std::unique_ptr<PackedOperation> pack(const Norm& norm, const ShortConvolution& source,
                                      const Loading& loading) {
  return std::make_unique<ShortConvolutionBlock>(norm, source, loading.capacity, loading.arena,
                                                 loading.pool);
}

template <>
OperationNeed need_of(const ShortConvolution& source, const Capacity& capacity) {
  return ShortConvolutionBlock::need(source, capacity);
}

}  // namespace moerun::cpu
