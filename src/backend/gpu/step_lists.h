// A step as the kernels read it: lists of rows, and of runs of rows.
#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "backend/backend.h"
#include "backend/gpu/attention_plan.h"
#include "backend/gpu/kernels/common/step_rows.h"

namespace moerun::gpu {

// How many there are of each list of a step. Steps of one shape launch the same kernels with the
// same arguments.
struct StepShape {
  int tokens = 0;
  // The sequences of up to kShortRows, and an empty run for each longer one that has replays.
  int short_runs = 0;
  int long_sequences = 0;
  int legs = 0;                       // Of those.
  std::vector<PieceCounts> pieces{};  // For each kind of attention.
  int sampled_rows = 0;
  int scored_rows = 0;
  int logit_rows = 0;
  bool has_lone_rows = false;  // Whether every short run is one row, with nothing to replay.
  bool has_masks = false;
  bool has_logprobs = false;  // Of sampled rows.

  auto operator<=>(const StepShape&) const = default;
};

struct PieceLists {
  const Piece* lone_rows = nullptr;
  const Piece* bands = nullptr;
  const Piece* sparse_rows = nullptr;
  const SplitRow* split_rows = nullptr;
};

// The lists themselves, in device memory.
struct StepLists {
  StepShape shape;
  std::vector<PieceLists> pieces{};
  const int* pages_written = nullptr;  // Of the pool, up to the last that ever was.
  const StepRow* rows = nullptr;
  const RowRun* short_runs = nullptr;
  const RowRun* long_sequences = nullptr;
  const RowRun* legs = nullptr;
  const StepRow* sampled_rows = nullptr;
  const Draw* draws = nullptr;
  const StepRow* scored_rows = nullptr;
  const TokenId* scored_tokens = nullptr;  // The one after each of those.
  const StepRow* logit_rows = nullptr;
  std::int64_t bytes = 0;  // Of them all.

  // Calls `use` with each list of runs and its length, so that every row is in one run.
  template <class Use>
  void for_each_run_list(const Use& use) const {
    if (shape.short_runs > 0) {
      use(short_runs, shape.short_runs);
    }
    if (shape.legs > 0) {
      use(legs, shape.legs);
    }
  }
};

inline int most_sampled_rows(const Capacity& capacity) {
  return capacity.slots + std::min(capacity.slots * kMaxDrafts, kMaxStepDrafts);
}

// Makes the lists of one stage's steps, in their order.
class StepLister {
 public:
  StepLister(std::span<const AttentionKind> kinds, int multiprocessors, const Capacity& capacity);

  // No step of so many tokens has more of any list. The lists themselves are null.
  [[nodiscard]] StepLists largest(int tokens) const;
  [[nodiscard]] std::int64_t most_bytes() const;

  // Writes the lists to `host`, from where one copy takes them to `device`.
  StepLists write(Step step, int pages_written, std::uint8_t* host, const std::uint8_t* device);

  void copy_slot(int from, int to) { first_drafts_.at(to) = first_drafts_.at(from); }

 private:
  RowRun run_of(const StepSequence& sequence, int first_row);

  std::vector<AttentionPlanner> planners_;
  Capacity capacity_;
  // For each slot: the position of the first draft in its last step, if that had any. Its recurrent
  // states are those before that position.
  std::vector<std::optional<int>> first_drafts_;
};

}  // namespace moerun::gpu
