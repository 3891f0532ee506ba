#pragma once

#include <set>
#include <vector>

#include "backend/proposer.h"

namespace moerun {

// Gives any backend a draft head that knows one text.
class ScriptedHead final : public Backend, public Proposer {
 public:
  // Its drafts for the `wrong` positions are not the text's, nor are those past the text's end.
  ScriptedHead(Backend& backend, std::vector<TokenId> text, std::set<int> wrong)
      : backend_(backend), text_(std::move(text)), wrong_(std::move(wrong)) {}

  std::vector<std::vector<TokenId>> propose(std::span<const Proposal> proposals,
                                            std::vector<float>* /*logits*/) override {
    std::vector<std::vector<TokenId>> all;
    for (const Proposal& proposal : proposals) {
      std::vector<TokenId>& drafts = all.emplace_back();
      for (int index = 0; index < proposal.drafts; ++index) {
        const int position = proposal.position + 1 + index;
        const TokenId right = position < std::ssize(text_) ? text_[position] : 0;
        drafts.push_back(wrong_.contains(position) ? (right + 1) % kTokens : right);
      }
    }
    return all;
  }

  void begin_sampling(int slot, const SamplingRule& rule, const TokensSoFar& tokens,
                      std::span<const TokenBias> biases) override {
    backend_.begin_sampling(slot, rule, tokens, biases);
  }
  void submit(Step step) override { backend_.submit(step); }
  void apply_masks(std::span<const MaskWord> masks) override { backend_.apply_masks(masks); }
  StepResult collect() override { return backend_.collect(); }
  void copy_slot(int from, int to) override { backend_.copy_slot(from, to); }
  void copy_page(int from, int to) override { backend_.copy_page(from, to); }
  void set_policy(const KernelPolicy& policy) override { backend_.set_policy(policy); }
  [[nodiscard]] BackendReport report() const override { return backend_.report(); }

 private:
  static constexpr int kTokens = 256;  // That every vocabulary has.

  Backend& backend_;
  std::vector<TokenId> text_;
  std::set<int> wrong_;
};

}  // namespace moerun
