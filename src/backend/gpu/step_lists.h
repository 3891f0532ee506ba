// A step as the kernels read it: lists of rows, and of runs of rows.
#pragma once

#include <compare>
#include <cstdint>

#include "backend/backend.h"
#include "backend/gpu/kernels/common/step_rows.h"

namespace moerun::gpu {

// How many there are of each list of a step. Steps of one shape launch the same kernels with the
// same arguments.
struct StepShape {
  int tokens = 0;
  int single_rows = 0;     // Sequences that have one token.
  int long_sequences = 0;  // The others, which the next two lists cut up.
  int query_bands = 0;
  int legs = 0;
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
  const RowRun* query_bands = nullptr;
  const RowRun* legs = nullptr;
  const StepRow* sampled_rows = nullptr;
  const StepRow* logit_rows = nullptr;
  std::int64_t bytes = 0;  // Of them all.
};

// No step of so many tokens has more of any list.
StepShape largest_shape(int tokens, const Capacity& capacity);
std::int64_t most_list_bytes(const Capacity& capacity);

// Writes the lists to `host`, from where one copy takes them to `device`.
StepLists write_lists(Step step, std::uint8_t* host, const std::uint8_t* device);

}  // namespace moerun::gpu
