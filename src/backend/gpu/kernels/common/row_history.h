#pragma once

#include <cstdint>

#include "backend/gpu/kernels/common/step_rows.h"

namespace moerun::gpu {

// What each slot keeps of its last positions, in a ring. A kernel may look up to kLegRows back, so
// only a sequence's first run reads the ring. That run also writes it, once it has read.
template <class T>
struct RowHistory {
  T* ring = nullptr;  // [slots, rows, width]
  int rows = 0;
  int width = 0;

  // In these, `offset` counts from the run's first row.
  [[nodiscard]] MOERUN_HOST_DEVICE T* at(const RowRun& run, int offset) const {
    return ring + (std::int64_t{run.slot} * rows + (run.first_position + offset) % rows) * width;
  }

  // From the step's own rows, if it is one of them.
  [[nodiscard]] MOERUN_HOST_DEVICE const T* find(const RowRun& run, int offset, const T* of_step,
                                                 int stride) const {
    return offset < -run.rows_before ? at(run, offset)
                                     : of_step + std::int64_t{run.first_row + offset} * stride;
  }

  // Calls `keep` with each offset that this run must write.
  template <class Keep>
  MOERUN_HOST_DEVICE void for_each_kept(const RowRun& run, const Keep& keep) const {
    const int end = run.rows_before == 0 ? run.rows + run.rows_after : 0;
    for (int offset = end > rows ? end - rows : 0; offset < end; ++offset) {
      keep(offset);
    }
  }
};

}  // namespace moerun::gpu
