#pragma once

#include <deque>
#include <span>
#include <vector>

#include "backend/proposer.h"

namespace moerun {

// One token of a step.
struct HostRow {
  TokenId token = 0;  // Never kLastSampled.
  int position = 0;
  int slot = 0;
  const int* pages = nullptr;  // The sequence's page table.
  bool is_draft = false;
};

// What the backends that run on the host share: the queue of results, sampling and the report.
// A step runs inside `submit`.
class HostBackend : public Backend, public Proposer {
 public:
  void begin_sampling(int slot, const SamplingRule& rule, const TokensSoFar& tokens,
                      std::span<const TokenBias> biases) final;
  void submit(Step step) final;
  void apply_masks(std::span<const MaskWord> masks) final;
  StepResult collect() final;
  std::vector<std::vector<TokenId>> propose(std::span<const Proposal> proposals,
                                            std::vector<float>* logits) final;
  void set_policy(const KernelPolicy& policy) final { policy_ = policy; }
  [[nodiscard]] BackendReport report() const final;

 protected:
  HostBackend(int vocab_size, const Capacity& capacity, const KernelPolicy& policy);

  // Runs the model on the rows, which are in the step's order, and writes [outputs, vocab_size]
  // logits for those whose indices `outputs` lists in rising order.
  virtual void forward(std::span<const HostRow> rows, std::span<const int> outputs,
                       std::span<float> logits) = 0;

  // Runs the draft head on one row of each of some sequences, and writes [rows, vocab_size] logits.
  virtual void forward_draft_head(std::span<const HostRow> rows, std::span<float> logits) = 0;

  // `forward` calls this once for each expert block, with the experts of all its rows.
  void record_routing(MoePath path, std::span<const int> chosen_experts);

  [[nodiscard]] const KernelPolicy& policy() const { return policy_; }

 private:
  struct Slot {
    SamplingRule rule;
    std::vector<TokenUse> uses;  // [vocab_size] if the rule penalizes.
    std::vector<TokenBias> biases;
    TokenId last_sampled = 0;
  };

  // A sequence whose rows have yet to be sampled.
  struct Draw {
    StepSequence sequence;  // Without its spans.
    int position = 0;       // Of the first of those rows.
    std::vector<TokenId> drafts;
    std::vector<float> logits;  // [sampled rows, vocab_size]
  };

  // Takes what the sequence asked of its output rows, but for their logits.
  void read_rows(const StepSequence& sequence, std::span<const float> logits, StepResult& result);
  void sample(Draw& draw, std::span<const MaskWord> masks, StepResult& result);

  int vocab_size_;
  KernelPolicy policy_;
  std::vector<Slot> slots_;
  std::vector<Draw> draws_;  // Of the last step.
  std::deque<StepResult> results_;
  BackendReport report_;
};

}  // namespace moerun
