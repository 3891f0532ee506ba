#pragma once

#include <span>
#include <vector>

#include "backend/cpu/convolution.h"
#include "model/facts.h"

namespace moerun::cpu {

// The mixers whose heads each keep a matrix. Mamba-2 is the delta rule without its correction: its
// x, B and C are values, keys and queries.
class RecurrentBlock final : public PackedOperation {
 public:
  RecurrentBlock(Norm norm, const Mamba2& source, const Capacity& capacity, Arena& arena,
                 ThreadPool& pool);
  RecurrentBlock(Norm norm, const DeltaRule& source, const Capacity& capacity, Arena& arena,
                 ThreadPool& pool);
  static OperationNeed need(const Mamba2& source, const Capacity& capacity);
  static OperationNeed need(const DeltaRule& source, const Capacity& capacity);

  void run(const Pass& pass) override;
  void copy_slot(int from, int to) override;

 private:
  // A token's row of scratch.floats holds z, the convolution's inputs, a and, for the delta rule,
  // b. The heads' results replace z.
  struct Shape {
    bool delta_rule = false;
    int heads = 0;
    int key_heads = 0;
    int key_size = 0;
    int value_size = 0;
    bool cycles_keys = false;

    // Counts the heads so that those which share their keys are neighbours.
    [[nodiscard]] int head_at(int place) const {
      const int sharing = heads / key_heads;
      return cycles_keys ? place % sharing * key_heads + place / sharing : place;
    }

    [[nodiscard]] int width() const { return heads * value_size; }
    [[nodiscard]] int key_width() const { return key_heads * key_size; }
    [[nodiscard]] int first_a() const { return 2 * (width() + key_width()); }
    [[nodiscard]] std::int64_t stride() const { return first_a() + 2 * heads; }

    // Among the convolution's channels.
    [[nodiscard]] int first_value() const { return delta_rule ? 2 * key_width() : 0; }
    [[nodiscard]] int first_key() const { return delta_rule ? key_width() : width(); }
    [[nodiscard]] int first_query() const { return delta_rule ? 0 : width() + key_width(); }

    // Of one head's matrix, as strips of [key_size, kStateColumns].
    [[nodiscard]] std::int64_t state_size() const {
      return std::int64_t{key_size} * round_up(value_size, kStateColumns);
    }

    // Of a DraftLog's entry, and of all that a slot has for a head: its matrix, and then its log.
    [[nodiscard]] int entry_size() const {
      return round_up(key_size + round_up(value_size, kStateColumns) + 2, kStateColumns);
    }
    [[nodiscard]] std::int64_t head_floats() const {
      return state_size() + kMaxRewind * entry_size() + kStateColumns;
    }
  };

  struct Leg;
  class DraftLog;

  template <class Source>
  RecurrentBlock(Norm norm, const Shape& shape, const Source& source, const Capacity& capacity,
                 Arena& arena, ThreadPool& pool);
  static Shape shape_of(const Mamba2& source);
  static Shape shape_of(const DeltaRule& source);
  static OperationNeed need(const Shape& shape, const Convolution& convolution,
                            const Capacity& capacity);

  [[nodiscard]] StepRows convolution_rows(const float* projected) const {
    return {projected + shape_.width(), shape_.stride()};
  }

  [[nodiscard]] float* state_of(const Sequence& sequence, int head) const {
    return states_.at(sequence.slot) + head * shape_.head_floats();
  }

  // Takes a sequence's tokens through some heads that share their keys, counted as by head_at.
  void scan(const Kernels& kernels, const Sequence& sequence, int first_head, int heads,
            float* projected);

  // Fills a padded row of `out` for each of the leg's tokens with SiLU of the convolution.
  void convolve(const Kernels& kernels, const Leg& leg, int first_channel, int channels,
                float* out) const;
  void read_keys(const Kernels& kernels, int key_head, Leg& leg) const;
  void advance_head(const Kernels& kernels, int head, Leg& leg);
  void write_head(const Kernels& kernels, int head, Leg& leg) const;

  Norm norm_;
  Shape shape_;
  std::vector<PackedLinear> inputs_;  // Their results lie side by side.
  PackedLinear output_;
  Decay decay_;
  std::vector<float> skip_;  // Mamba-2's.
  Norm result_norm_;
  Curve gate_curve_ = Curve::swish;
  SlotConvolution convolution_;
  SlotFloats states_;
};

}  // namespace moerun::cpu
