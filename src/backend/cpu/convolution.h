#pragma once

#include <span>
#include <vector>

#include "backend/cpu/history.h"

namespace moerun::cpu {

// A causal convolution over a history.
class SlotConvolution : public SlotHistory {
 public:
  SlotConvolution(const Convolution& source, const Capacity& capacity, Arena& arena);

  static std::int64_t bytes(const Convolution& source, const Capacity& capacity) {
    return SlotHistory::bytes(source.channels(), source.span(), capacity);
  }

  // Fills `out` with the results of the sequence's token, from this channel on.
  void apply(const Kernels& kernels, const StepRows& rows, const Sequence& sequence, int token,
             int first_channel, std::span<float> out) const;

 private:
  int width_;
  int dilation_;
  std::vector<float> taps_;  // [width, channels]
  std::vector<float> bias_;
};

class ShortConvolutionBlock final : public PackedOperation {
 public:
  ShortConvolutionBlock(Norm norm, const ShortConvolution& source, const Capacity& capacity,
                        Arena& arena, ThreadPool& pool);
  static OperationNeed need(const ShortConvolution& source, const Capacity& capacity);

  void run(const Pass& pass) override;
  void copy_slot(int from, int to) override { convolution_.copy_slot(from, to); }

 private:
  // From b, c and x in scratch.floats to scratch.inner, for some channels of one sequence.
  void mix(const Kernels& kernels, const Sequence& sequence, int first_channel, int count,
           Scratch& scratch);

  Norm norm_;
  PackedLinear input_;
  PackedLinear output_;
  SlotConvolution convolution_;
};

}  // namespace moerun::cpu
