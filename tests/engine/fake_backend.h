#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <map>
#include <set>
#include <utility>
#include <vector>

#include "backend/backend.h"

namespace moerun {

// Checks each step against the contract of Backend, and records it. The next token is a hash of
// all the sequence's tokens, read back through its page table, so any mix-up changes the reply.
class FakeBackend : public Backend {
 public:
  static constexpr int kVocabulary = 1'000'000;

  static TokenId next_token(std::span<const TokenId> tokens) {
    std::uint64_t hash = 0;
    for (const TokenId token : tokens) {
      hash = random_bits(hash, token);
    }
    return static_cast<TokenId>(hash % kVocabulary);
  }

  explicit FakeBackend(const Capacity& capacity)
      : capacity_(capacity), cache_(static_cast<std::size_t>(capacity.pages) * kPageTokens) {}

  void begin_sampling(int slot, const SamplingRule& /*rule*/, const TokensSoFar& tokens) override {
    last_sampled_.erase(slot);
    prompts.emplace_back(tokens.prompt.begin(), tokens.prompt.end());
  }

  void submit(Step step) override {
    EXPECT_LT(queued(), kMaxQueuedSteps);
    StepResult& result = results_.emplace_back();
    std::vector<int>& shape = steps.emplace_back();
    std::set<int> slots;
    int tokens = 0;
    for (const StepSequence& sequence : step) {
      EXPECT_TRUE(sequence.slot < capacity_.slots && slots.insert(sequence.slot).second);
      shape.push_back(static_cast<int>(sequence.tokens.size()));
      tokens += shape.back();
      run(sequence, result);
    }
    EXPECT_TRUE(tokens > 0 && tokens <= capacity_.step_tokens) << tokens;
    report_.routed_blocks += 1;
    report_.distinct_experts += tokens;
  }

  StepResult collect() override {
    StepResult result = std::move(results_.at(0));
    results_.pop_front();
    return result;
  }

  // All that it keeps of a sequence is in pages.
  void copy_slot(int from, int to) override {
    EXPECT_TRUE(std::min(from, to) >= 0 && std::max(from, to) < capacity_.slots);
    copies.emplace_back(from, to);
  }

  void copy_page(int from, int to) override {
    ASSERT_TRUE(from != to && std::min(from, to) >= 0 && std::max(from, to) < capacity_.pages);
    std::copy_n(cache_.begin() + from * kPageTokens, kPageTokens,
                cache_.begin() + to * kPageTokens);
  }

  void set_policy(const KernelPolicy& policy) override {
    EXPECT_EQ(queued(), 0);
    report_.moe_path = policy.fused ? MoePath::fused : MoePath::gather;
    paths.push_back(report_.moe_path);
  }

  [[nodiscard]] BackendReport report() const override {
    EXPECT_EQ(queued(), 0);
    return report_;
  }

  [[nodiscard]] int queued() const { return static_cast<int>(results_.size()); }

  std::vector<std::vector<int>> steps;  // The tokens of each sequence of each step.
  std::vector<std::vector<TokenId>> prompts;
  std::vector<std::pair<int, int>> copies;  // From and to.
  std::vector<MoePath> paths;               // Of each policy.
  int not_finite_at = -1;                   // A position.

 private:
  // A row's one logit is the next token.
  void run(const StepSequence& sequence, StepResult& result) {
    const int end = sequence.position + static_cast<int>(sequence.tokens.size());
    ASSERT_LE(end, capacity_.context);
    ASSERT_EQ(std::ssize(sequence.pages), ceil_div(end, kPageTokens));
    std::vector<TokenId> history;
    for (int position = 0; position < end; ++position) {
      TokenId& cached =
          cache_.at(sequence.pages[position / kPageTokens] * kPageTokens + position % kPageTokens);
      if (position >= sequence.position) {
        const TokenId token = sequence.tokens[position - sequence.position];
        cached = token == kLastSampled ? last_sampled_.at(sequence.slot) : token;
      }
      history.push_back(cached);
      if (position >= sequence.position && sequence.output == StepOutput::logits) {
        result.logits.push_back(static_cast<float>(next_token(history)));
      }
    }
    if (sequence.output == StepOutput::sample) {
      const TokenId token = last_sampled_[sequence.slot] = next_token(history);
      result.sampled.push_back(end - 1 == not_finite_at ? kNotFinite : token);
    }
  }

  Capacity capacity_;
  std::vector<TokenId> cache_;
  std::map<int, TokenId> last_sampled_;
  std::deque<StepResult> results_;
  BackendReport report_;
};

}  // namespace moerun
