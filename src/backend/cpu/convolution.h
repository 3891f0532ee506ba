#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "backend/cpu/operation.h"

namespace moerun::cpu {

// The tokens that one sequence has in a step.
struct Sequence {
  int slot = 0;
  int position = 0;  // Of the first.
  int first_row = 0;
  int tokens = 0;
};

std::vector<Sequence> sequences_of(std::span<const TokenPlace> places);

// The same number of floats for each slot.
class SlotFloats {
 public:
  SlotFloats(std::int64_t size, const Capacity& capacity, Arena& arena)
      : size_(size), values_(arena.allocate<float>(size * capacity.slots)) {}

  [[nodiscard]] float* at(int slot) const { return values_ + slot * size_; }
  void copy(int from, int to) const { std::copy_n(at(from), size_, at(to)); }

 private:
  std::int64_t size_;
  float* values_;
};

// A causal convolution and each slot's last inputs. Any thread may compute any of a step's results
// until `remember` is called for their channels.
class SlotConvolution {
 public:
  // A step's inputs: a row for each token.
  struct Rows {
    const float* values = nullptr;
    std::int64_t stride = 0;
  };

  SlotConvolution(const Convolution& source, const Capacity& capacity, Arena& arena);
  static std::int64_t bytes(const Convolution& source, const Capacity& capacity);

  [[nodiscard]] int channels() const { return static_cast<int>(bias_.size()); }

  // Fills `out` with the results of the sequence's token, from this channel on.
  void apply(const Kernels& kernels, const Rows& rows, const Sequence& sequence, int token,
             int first_channel, std::span<float> out) const;

  // Keeps the sequence's last inputs for its next step.
  void remember(const Rows& rows, const Sequence& sequence, int first_channel, int count);

  void copy_slot(int from, int to) { history_.copy(from, to); }

 private:
  // A negative token came before this step.
  [[nodiscard]] const float* input(const Rows& rows, const Sequence& sequence, int token) const;

  int width_;
  std::vector<float> taps_;  // [width, channels]
  std::vector<float> bias_;
  std::vector<float> zeros_;  // The input before position 0.
  SlotFloats history_;        // [width - 1, channels], the oldest first.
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
