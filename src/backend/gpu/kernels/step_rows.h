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

constexpr int kQueryTileRows = 128;

// Up to kQueryTileRows consecutive tokens of a sequence that has several in the step.
struct alignas(16) QueryTile {
  int first_row = 0;
  int rows = 0;
  int first_position = 0;
  int slot = 0;
};

}  // namespace moerun::gpu
