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

// A block attends to this many positions in less time than it takes to merge splits.
constexpr int kShallowPositions = 256;

constexpr int kQueryBandRows = 128;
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
};

}  // namespace moerun::gpu
