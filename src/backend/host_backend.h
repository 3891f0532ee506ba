#pragma once

#include <deque>
#include <span>
#include <vector>

#include "backend/backend.h"

namespace moerun {

// One token of a step.
struct HostRow {
  TokenId token = 0;  // Never kLastSampled.
  int position = 0;
  int slot = 0;
  const int* pages = nullptr;  // The sequence's page table.
};

// What the backends that run on the host share: the queue of results, sampling and the report.
// A step runs inside `submit`.
class HostBackend : public Backend {
 public:
  void begin_sampling(int slot, const SamplingRule& rule, const TokensSoFar& tokens) final;
  void submit(Step step) final;
  StepResult collect() final;
  void set_policy(const KernelPolicy& policy) final { policy_ = policy; }
  [[nodiscard]] BackendReport report() const final;

 protected:
  HostBackend(int vocab_size, const Capacity& capacity, const KernelPolicy& policy);

  // Runs the model on the rows, which are in the step's order, and writes [outputs, vocab_size]
  // logits for those whose indices `outputs` lists in rising order.
  virtual void forward(std::span<const HostRow> rows, std::span<const int> outputs,
                       std::span<float> logits) = 0;

  // `forward` calls this once for each expert block, with the experts of all its rows.
  void record_routing(MoePath path, std::span<const int> chosen_experts);

  [[nodiscard]] const KernelPolicy& policy() const { return policy_; }

 private:
  struct Slot {
    SamplingRule rule;
    std::vector<TokenUse> uses;  // [vocab_size] if the rule penalizes.
    TokenId last_sampled = 0;
  };

  TokenId sample(const StepSequence& sequence, std::span<float> logits);

  int vocab_size_;
  KernelPolicy policy_;
  std::vector<Slot> slots_;
  std::deque<StepResult> results_;
  BackendReport report_;
};

}  // namespace moerun
