// What a slot keeps of its sequence.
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
  int drafts = 0;  // The last so many.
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

// A step's inputs: a row for each token.
struct StepRows {
  const float* values = nullptr;
  std::int64_t stride = 0;
};

// Each slot's last inputs, in a ring by position. Any thread may read any of a step's inputs until
// `remember` is called for their channels.
class SlotHistory {
 public:
  // A token reads up to `span` positions back.
  SlotHistory(int channels, int span, const Capacity& capacity, Arena& arena);
  static std::int64_t bytes(int channels, int span, const Capacity& capacity);

  [[nodiscard]] int channels() const { return static_cast<int>(zeros_.size()); }

  // A negative token came before this step.
  [[nodiscard]] const float* input(const StepRows& rows, const Sequence& sequence, int token) const;

  // Keeps the sequence's last inputs for its next step.
  void remember(const StepRows& rows, const Sequence& sequence, int first_channel, int count);

  void copy_slot(int from, int to) { rings_.copy(from, to); }

 private:
  [[nodiscard]] float* kept(const Sequence& sequence, int token) const {
    return rings_.at(sequence.slot) + (sequence.position + token) % ring_rows_ * zeros_.size();
  }

  int ring_rows_;
  std::vector<float> zeros_;  // The input before position 0.
  SlotFloats rings_;
};

}  // namespace moerun::cpu
