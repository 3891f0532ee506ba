#pragma once

#include <compare>
#include <vector>

#include "backend/backend.h"
#include "backend/gpu/kernels/step_rows.h"
#include "backend/gpu/runtime.h"

namespace moerun::gpu {

// How many there are of each list of a step. Steps of one shape launch the same kernels with the
// same arguments.
struct StepShape {
  int tokens = 0;
  int single_rows = 0;     // Sequences that have one token.
  int long_sequences = 0;  // The others, which the next two lists cut up.
  int query_tiles = 0;
  int scan_chunks = 0;
  int sampled_rows = 0;
  int logit_rows = 0;
  bool is_deep = false;  // Whether a single row lies past kShallowPositions.

  auto operator<=>(const StepShape&) const = default;
};

// The lists themselves, in device memory.
struct StepLists {
  StepShape shape;
  const StepRow* rows = nullptr;
  const RowRun* single_rows = nullptr;
  const RowRun* long_sequences = nullptr;
  const RowRun* query_tiles = nullptr;
  const RowRun* scan_chunks = nullptr;
  const StepRow* sampled_rows = nullptr;
  const StepRow* logit_rows = nullptr;
};

// Carries the description of one queued step to the device, in one copy.
class StepInput {
 public:
  explicit StepInput(const Capacity& capacity);

  // The step that last used this object has ended.
  StepLists upload(Queue& queue, Step step);

  // Brings a sequence's row of the device's page tables up to date. `known` is what that row holds.
  void upload_pages(Queue& queue, const StepSequence& sequence, std::vector<int>& known, int* row);

 private:
  int table_stride_;
  std::int64_t list_bytes_;
  PinnedMemory host_lists_;
  DeviceMemory device_lists_;
  PinnedMemory host_tables_;  // [slots, table_stride_]
};

}  // namespace moerun::gpu
