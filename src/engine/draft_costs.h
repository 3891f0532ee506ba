// What drafts add to a step. It follows from shapes alone, so that a repeated request decides
// alike.
#pragma once

#include <cstdint>

#include "backend/cache_layout.h"
#include "backend/kernel_choice.h"

namespace moerun {

struct ModelDescription;

// Each is a share of the time of one stream's plain step, at a short context.
struct DraftCosts {
  double experts = 0;         // Reading one token's routed experts.
  double expert_overlap = 0;  // The chance that a further row needs one that some given row does.
  double row = 0;             // The arithmetic of each further row.
  double least_row = 0;       // With its experts, where arithmetic bounds a step and not memory.
  double several_rows = 0;    // Leaving the kernels of one row.
  double position = 0;        // Reading one position's keys and values.
  double row_position = 0;    // The arithmetic of one row's attention to one position.
  double head_pass = 0;       // A draft of the head, for all sequences at once.
  double wait = 0;            // Having no step queued ahead.

  // `positions` sums the lengths of the sequences, and `seen` that of each row's sequence.
  [[nodiscard]] double of_step(int rows, std::int64_t positions, std::int64_t seen) const;
};

DraftCosts draft_costs(DeviceKind device, const Capacity& capacity, const ModelDescription& model);

}  // namespace moerun
