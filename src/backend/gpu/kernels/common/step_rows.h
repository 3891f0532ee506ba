// What kernels know of a step. It lives in device memory, so one graph serves many steps.
#pragma once

#include "base/numeric.h"

namespace moerun::gpu {

struct alignas(16) StepRow {
  TokenId token = 0;  // Or kLastSampled.
  int position = 0;
  int slot = 0;
  int index = 0;  // Of this row in the step.
};

// What the sampler knows of a row, beside its StepRow. A sequence's sampled rows are neighbours.
struct alignas(16) Draw {
  int drafts_before = 0;  // The rows of its sequence before it, and so the drafts up to its own.
  int drafts_after = 0;
  int mask = -1;            // Its index among the step's masks, if it has one.
  int simulated_kept = -1;  // If set, as in StepSequence.
};

// The kernels of decode take a sequence that has up to this many rows in a step. A longer one is
// scanned in legs.
constexpr int kShortRows = 8;
constexpr int kLegRows = 32;

// Consecutive rows of one sequence.
struct alignas(16) RowRun {
  int first_row = 0;
  int rows = 0;
  int first_position = 0;
  int slot = 0;
  int rows_before = 0;  // Of the same sequence, in this step.
  int rows_after = 0;
  int first_leg = 0;  // The sequence's, among the step's legs.
  int drafts = 0;     // Of the rows. A state is stored as it is before them.
  int replays = 0;    // Kept drafts of the step before, which the stored state has yet to take.
};

}  // namespace moerun::gpu
