#pragma once

#include <vector>

#include "backend/gpu/runtime.h"
#include "backend/gpu/stage_model.h"
#include "backend/proposer.h"

namespace moerun::gpu {

// Queues the draft head's passes one after another, and waits only for the last. A pass has few
// kernels and reads the whole output head, so its launches keep ahead of it without a graph.
class DraftQueue {
 public:
  // The model has a draft head, and outlives this.
  DraftQueue(const StageModel& model, const Card& card, const Capacity& capacity);

  // As Proposer's. `setting` lacks the lists, and `rules` is [slots].
  std::vector<std::vector<TokenId>> propose(PassSetting setting,
                                            std::span<const Proposal> proposals,
                                            std::span<const SamplingRule> rules,
                                            std::vector<float>* logits);

 private:
  const DeviceDraftHead& draft_head_;
  const Head& head_;
  StepLister lister_;
  std::int64_t list_bytes_;  // Of each pass.
  PinnedMemory host_lists_;
  DeviceMemory device_lists_;
  PinnedMemory delivered_;  // [kMaxDrafts, kMaxProposals] tokens.
};

}  // namespace moerun::gpu
