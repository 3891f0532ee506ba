#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/gpu/head.h"
#include "backend/gpu/runtime.h"

namespace moerun::gpu {

// The host's memory through which one queued step gets its masks and returns its results.
class StepMail {
 public:
  StepMail(int vocab_size, const Capacity& capacity);

  // `rules` is [slots].
  StepOutputs expect(Step step, std::span<const SamplingRule> rules);

  void write_masks(std::span<const MaskWord> masks);

  // Once the step has ended.
  StepResult read();

 private:
  int vocab_size_;
  PinnedMemory masks_;
  PinnedMemory sampled_;
  PinnedMemory sampled_logprobs_;
  PinnedMemory scores_;
  std::vector<std::optional<int>> sampled_tops_;  // For each sampled row, its top_logprobs.
  std::vector<int> scored_tops_;
  std::vector<float> logits_;
};

}  // namespace moerun::gpu
