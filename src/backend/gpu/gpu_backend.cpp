// The queue of steps on one or more GPUs.
#include <algorithm>
#include <array>
#include <deque>

#include "backend/gpu/gpu.h"
#include "backend/gpu/stage.h"
#include "backend/gpu/step_mail.h"
#include "backend/host_sampling.h"

namespace moerun::gpu {
namespace {

bool feeds_last_sampled(Step step) {
  return std::ranges::any_of(
      step, [](const StepSequence& sequence) { return sequence.tokens.front() == kLastSampled; });
}

class GpuBackend final : public Backend, public Proposer {
 public:
  GpuBackend(const Device& device, const ModelDescription& model, const Capacity& capacity,
             const KernelPolicy& policy)
      : vocab_size_(model.vocab_size), rules_(capacity.slots) {
    select_device(device.cards.front().ordinal);
    const std::int64_t token_bytes = sizeof(TokenId) * capacity.slots;
    for (std::optional<StepMail>& mail : mail_) {
      mail.emplace(vocab_size_, capacity);
    }
    if (capacity.stage_count() > 1) {
      last_sampled_ = allocate_pinned(token_bytes);
      std::fill_n(last_sampled_.get(), token_bytes, 0);
    }
    for (int stage = 0; stage < capacity.stage_count(); ++stage) {
      stages_.emplace_back(device, model, capacity, stage,
                           reinterpret_cast<TokenId*>(last_sampled_.get()), pin_quota_);
    }
    routed_blocks_ = std::ranges::count_if(model.operations(), [](const Operation* operation) {
      return std::holds_alternative<RoutedExperts>(*operation);
    });
    set_policy(policy);
  }

  void begin_sampling(int slot, const SamplingRule& rule, const TokensSoFar& tokens,
                      std::span<const TokenBias> biases) override {
    rules_[slot] = rule;
    stages_.back().begin_sampling(slot, rule, token_uses(rule, tokens, vocab_size_), biases);
  }

  void submit(Step step) override {
    // Each ticket has its own graphs, so steps that come one at a time all take the first.
    if (submitted_ == collected_) {
      submitted_ = 0;
      collected_ = 0;
    }
    const int number = static_cast<int>(submitted_++ % kMaxQueuedSteps);
    const StepOutputs outputs = mail_[number]->expect(step, rules_);

    // Otherwise the first card starts on a prompt's next step while the others end this one.
    if (stages_.size() > 1 && feeds_last_sampled(step)) {
      stages_.front().follow(stages_.back());
    }
    Stage* before = nullptr;
    for (Stage& stage : stages_) {
      if (const MoePath path = stage.submit(step, number, outputs, before); path != MoePath::none) {
        report_.moe_path = path;
      }
      before = &stage;
    }
    report_.routed_blocks += routed_blocks_;
  }

  void apply_masks(std::span<const MaskWord> masks) override {
    const int number = static_cast<int>((submitted_ - 1) % kMaxQueuedSteps);
    mail_[number]->write_masks(masks);
    stages_.back().sample_masked(number);
  }

  StepResult collect() override {
    const int number = static_cast<int>(collected_++ % kMaxQueuedSteps);
    stages_.back().await(number);
    return mail_[number]->read();
  }

  std::vector<std::vector<TokenId>> propose(std::span<const Proposal> proposals,
                                            std::vector<float>* logits) override {
    return stages_.back().propose(proposals, rules_, logits);
  }

  void copy_slot(int from, int to) override {
    for (Stage& stage : stages_) {
      stage.copy_slot(from, to);
    }
  }

  void copy_page(int from, int to) override {
    for (Stage& stage : stages_) {
      stage.copy_page(from, to);
    }
  }

  void set_policy(const KernelPolicy& policy) override {
    for (Stage& stage : stages_) {
      stage.set_policy(policy);
    }
  }

  [[nodiscard]] BackendReport report() const override {
    BackendReport report = report_;
    for (const Stage& stage : stages_) {
      stage.add_to(report);
    }
    return report;
  }

 private:
  int vocab_size_;
  std::int64_t routed_blocks_ = 0;
  std::vector<SamplingRule> rules_;  // [slots], as on the device.
  std::array<std::optional<StepMail>, kMaxQueuedSteps> mail_;
  PinnedMemory last_sampled_;
  PinQuota pin_quota_ = pin_quota_from_environment();
  std::deque<Stage> stages_;  // They end first, and wait for what writes to the memory above.
  std::int64_t submitted_ = 0;
  std::int64_t collected_ = 0;
  BackendReport report_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(const Device& device, const ModelDescription& model,
                                      const Capacity& capacity, const KernelPolicy& policy) {
  return std::make_unique<GpuBackend>(device, model, capacity, policy);
}

}  // namespace moerun::gpu
