// Gives the jobs of a step their drafts. It decides from tokens and counts alone, never from a
// clock, so a request that is repeated on an idle engine runs the same steps.
#pragma once

#include <vector>

#include "backend/proposer.h"
#include "engine/scheduler.h"

namespace moerun {

struct DraftSetting {
  DraftMode mode = DraftMode::off;
  bool has_head = false;  // Then the backend is a Proposer.
  DraftCosts costs{};
};

DraftSetting draft_setting(DraftMode mode, DeviceKind device, const Capacity& capacity,
                           const ModelDescription& model);

class DraftPlanner {
 public:
  DraftPlanner(const DraftSetting& setting, Backend& backend, const Capacity& capacity);

  // Whether `make_drafts` would make any, as far as the tokens that have been delivered tell. No
  // job feeds a token at `end_position` or after it.
  [[nodiscard]] bool wants_drafts(Scheduler& scheduler, int end_position) const;

  // No step may be queued, and the next must have every job that can feed a token.
  void make_drafts(Scheduler& scheduler, int end_position) const;

 private:
  struct Order {
    Job* job = nullptr;
    DraftChoice choice;
  };

  // For the jobs that get any drafts.
  [[nodiscard]] std::vector<Order> choose(Scheduler& scheduler, int end_position) const;

  DraftSetting setting_;
  Drafters drafters_;
  Proposer* proposer_;
  int step_tokens_;
};

}  // namespace moerun
