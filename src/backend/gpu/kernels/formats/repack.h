// The kernels that run while a model loads.
#pragma once

#include "backend/gpu/kernels/common/launch.h"
#include "backend/gpu/kernels/formats/packed_matrix.h"
#include "checkpoint/synthetic_values.h"

namespace moerun::gpu {

// Some rows of some experts, on the device as a checkpoint stores them, and where their tiles go.
struct Repack {
  RowBuffers first;   // [experts, rows]
  RowBuffers second;  // If set, its rows alternate with the first's, as up's do with gate's.
  Format format;      // As stored.
  int experts = 0;
  int rows = 0;
  int columns = 0;
  PackedPlace
      place;  // Its strips are written for each expert. Rows past the source's become zeros.
};

void launch_repack(Queue& queue, const Repack& repack);

// Rows of a synthetic matrix, counted through the whole stack.
struct Synthesis {
  SyntheticRecipe recipe;
  Format format;
  std::int64_t first_row = 0;
  std::int64_t rows = 0;
  int columns = 0;
  RowBuffers out;
};

void launch_synthesis(Queue& queue, const Synthesis& synthesis);

}  // namespace moerun::gpu
