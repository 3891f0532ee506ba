// Shares the tokens of a step among the jobs that run.
#pragma once

#include <span>
#include <vector>

#include "engine/job.h"

namespace moerun {

struct StepLimits {
  int tokens = 0;         // In all.
  int prompt_tokens = 0;  // Of prompts, while a job decodes and so waits for each step.
  int logit_rows = 0;     // Of prompts whose logits come to the host.
  int decode_steps = 0;   // That jobs which decode get to themselves after waiting for a prompt.
  bool scores_on_host = false;  // Whether those of every scored prompt do.
};

StepLimits step_limits(DeviceKind device, const Capacity& capacity, int vocab_size);

// A job, and tokens that it can feed or is to feed.
struct Share {
  Job* job = nullptr;
  int tokens = 0;
};

class StepPlanner {
 public:
  explicit StepPlanner(const StepLimits& limits) : limits_(limits) {}

  // `offers` has the oldest job first. Each job that decodes gets its token. The prompts with the
  // least left get the rest, so that a short one passes a long one; but the oldest gets a quarter
  // at least, so that it ends.
  std::vector<Share> plan(std::span<const Share> offers);

 private:
  StepLimits limits_;
  int steps_owed_ = 0;  // To the jobs that decode.
};

}  // namespace moerun
