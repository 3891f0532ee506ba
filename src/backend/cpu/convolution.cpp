#include "backend/cpu/convolution.h"

#include <functional>
#include <utility>

namespace moerun::cpu {

SlotConvolution::SlotConvolution(const Convolution& source, const Capacity& capacity, Arena& arena)
    : SlotHistory(source.channels(), source.span(), capacity, arena),
      width_(source.width),
      dilation_(source.dilation),
      taps_(source.taps.size()),
      bias_(source.bias) {
  bias_.resize(source.channels());
  for (std::size_t index = 0; index < taps_.size(); ++index) {
    taps_[index % width_ * channels() + index / width_] = source.taps[index];
  }
}

void SlotConvolution::apply(const Kernels& kernels, const StepRows& rows, const Sequence& sequence,
                            int token, int first_channel, std::span<float> out) const {
  std::copy_n(&bias_[first_channel], out.size(), out.begin());
  for (int tap = 0; tap < width_; ++tap) {
    const float* const inputs = input(rows, sequence, token - (width_ - 1 - tap) * dilation_);
    kernels.multiply_add(&taps_[tap * channels() + first_channel], inputs + first_channel, out);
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
  const StepRows products{scratch.floats, input_.weight->rows()};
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
