#include "backend/cpu/history.h"

#include "model/facts.h"

namespace moerun::cpu {

std::vector<Sequence> sequences_of(std::span<const TokenPlace> places) {
  std::vector<Sequence> sequences;
  for (int row = 0; row < std::ssize(places); ++row) {
    if (sequences.empty() || sequences.back().slot != places[row].view.slot) {
      sequences.push_back({places[row].view.slot, places[row].position, row, 0});
    }
    ++sequences.back().tokens;
    sequences.back().drafts += places[row].is_draft ? 1 : 0;
  }
  return sequences;
}

SlotHistory::SlotHistory(int channels, int span, const Capacity& capacity, Arena& arena)
    : ring_rows_(span + kMaxRewind),
      zeros_(channels),
      rings_(std::int64_t{ring_rows_} * channels, capacity, arena) {}

std::int64_t SlotHistory::bytes(int channels, int span, const Capacity& capacity) {
  return std::int64_t{span + kMaxRewind} * channels * capacity.slots * bytes_of(FloatType::f32);
}

const float* SlotHistory::input(const StepRows& rows, const Sequence& sequence, int token) const {
  if (token >= 0) {
    return rows.values + (sequence.first_row + token) * rows.stride;
  }
  return sequence.position + token < 0 ? zeros_.data() : kept(sequence, token);
}

void SlotHistory::remember(const StepRows& rows, const Sequence& sequence, int first_channel,
                           int count) {
  for (int token = std::max(0, sequence.tokens - ring_rows_); token < sequence.tokens; ++token) {
    std::copy_n(input(rows, sequence, token) + first_channel, count,
                kept(sequence, token) + first_channel);
  }
}

}  // namespace moerun::cpu
