#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "backend/host_sampling.h"
#include "backend/proposer.h"
#include "base/error.h"
#include "model/description.h"

namespace moerun {

// Checks each step against the contract of Backend, and records it. The next token is a hash of
// all the sequence's tokens, read back through its page table, so any mix-up changes the reply.
class FakeBackend : public Backend, public Proposer {
 public:
  static constexpr int kVocabulary = 1'000'000;
  static constexpr const char* kFault = "the device is out of memory";

  static Operation recurrent_mixer() {
    DeltaRule mixer;
    mixer.heads = mixer.key_size = mixer.value_size = 1;
    return mixer;
  }

  static ModelDescription model(int vocab_size = kVocabulary,
                                const Operation& mixer = Attention{}) {
    ModelDescription model;
    model.vocab_size = vocab_size;
    model.blocks.push_back({0, {{{}, mixer}}});
    return model;
  }

  // With a recurrent model, it also checks that a slot has the state of its sequence's tokens.
  explicit FakeBackend(const Capacity& capacity,
                       const ModelDescription& model = FakeBackend::model())
      : capacity_(capacity),
        vocab_size_(model.vocab_size),
        is_recurrent_(!std::holds_alternative<Attention>(*model.operations().at(0))),
        cache_(static_cast<std::size_t>(capacity.pages + capacity.host_pages) * kPageTokens),
        states_(capacity.slots + capacity.host_slots) {}

  // What it draws after the prompt, if nothing stops it.
  [[nodiscard]] std::vector<TokenId> reply(std::span<const TokenId> prompt, int length) const {
    std::uint64_t hash = 0;
    for (const TokenId token : prompt) {
      hash = random_bits(hash, token);
    }
    std::vector<TokenId> tokens(length);
    for (TokenId& token : tokens) {
      token = token_after(hash);
      hash = random_bits(hash, token);
    }
    return tokens;
  }

  void begin_sampling(int slot, const SamplingRule& /*rule*/, const TokensSoFar& tokens,
                      std::span<const TokenBias> biases) override {
    EXPECT_TRUE(draws_.empty());
    last_sampled_.erase(slot);
    biases_[slot].assign(biases.begin(), biases.end());
    prompts.emplace_back(tokens.prompt.begin(), tokens.prompt.end());
  }

  void submit(Step step) override {
    if (std::ssize(steps) == steps_before_fault) {
      throw Error(kFault);
    }
    EXPECT_LT(queued(), kMaxQueuedSteps);
    EXPECT_TRUE(draws_.empty());
    steps_queued_ahead += queued();
    StepResult& result = results_.emplace_back();
    std::vector<int>& shape = steps.emplace_back();
    std::set<int> slots;
    int tokens = 0;
    for (const StepSequence& sequence : step) {
      EXPECT_TRUE(sequence.slot < capacity_.slots && slots.insert(sequence.slot).second);
      shape.push_back(static_cast<int>(sequence.tokens.size()));
      tokens += shape.back();
    }
    for (const StepSequence& sequence : step) {
      run(sequence, random_bits(tokens, step.size()), result);
    }
    EXPECT_TRUE(tokens > 0 && tokens <= capacity_.step_tokens) << tokens;
    report_.routed_blocks += 1;
    report_.distinct_experts += tokens;
    if (std::ranges::none_of(step, &StepSequence::is_masked)) {
      apply_masks({});
    }
  }

  StepResult collect() override {
    EXPECT_TRUE(draws_.empty() || queued() > 1);
    StepResult result = std::move(results_.at(0));
    results_.pop_front();
    return result;
  }

  void apply_masks(std::span<const MaskWord> masks) override {
    bool is_reached = true;
    for (const Draw& draw : std::exchange(draws_, {})) {
      const std::size_t words = draw.sequence.is_masked ? mask_words(vocab_size_) : 0;
      ASSERT_LE(words, masks.size());
      const TokenId token = sample(draw, masks.first(words), results_.back());
      if (is_reached || draw.row == 0) {
        last_sampled_[draw.sequence.slot] = token;
        const std::optional<int> simulated = draw.sequence.simulated_kept;
        is_reached = simulated ? draw.row < *simulated : token == draw.next_draft;
      }
      masks = masks.subspan(words);
    }
    EXPECT_TRUE(masks.empty());
  }

  std::vector<std::vector<TokenId>> propose(std::span<const Proposal> wanted,
                                            std::vector<float>* /*logits*/) override {
    EXPECT_EQ(queued(), 0);
    EXPECT_LE(std::ssize(wanted), kMaxProposals);
    ++proposals;
    std::vector<std::vector<TokenId>> all;
    for (const Proposal& proposal : wanted) {
      EXPECT_EQ(std::ssize(proposal.pages),
                ceil_div(proposal.position + proposal.drafts + 1, kPageTokens));
      std::uint64_t hash = 0;
      for (int position = 0; position < proposal.position; ++position) {
        hash = random_bits(hash, cached_at(proposal.pages, position).token);
      }
      std::vector<TokenId>& drafts = all.emplace_back();
      for (TokenId token = proposal.token; std::ssize(drafts) < proposal.drafts;) {
        hash = random_bits(hash, token);
        token = token_after(random_unit(hash, 0) < right_drafts ? hash : hash + 1);
        token = token == damaged_token ? 0 : token;
        drafts.push_back(is_head_damaged ? kNotFinite : token);
      }
    }
    return all;
  }

  void copy_slot(int from, int to) override {
    EXPECT_TRUE(draws_.empty());
    ASSERT_LT(std::min(from, to), capacity_.slots);
    states_.at(to) = states_.at(from);
  }

  void copy_page(int from, int to) override {
    EXPECT_TRUE(draws_.empty());
    ASSERT_TRUE(from != to && std::min(from, to) >= 0 && std::min(from, to) < capacity_.pages);
    ASSERT_LT(std::max(from, to), capacity_.pages + capacity_.host_pages);
    pages_from_host += from >= capacity_.pages ? 1 : 0;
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
  std::vector<MoePath> paths;    // Of each policy.
  std::vector<TokenId> decoded;  // What steps of one token were given.
  int pages_from_host = 0;
  int steps_before_fault = -1;
  int steps_queued_ahead = 0;
  int proposals = 0;
  double right_drafts = 0.7;  // The share of its head's.
  bool is_head_damaged = false;

  // As on a GPU, it spoils even the earlier tokens of its step. A spoiled position makes the logits
  // of every later one not finite.
  std::optional<TokenId> damaged_token;

  // As on a GPU, what a position caches then depends on the shape of its step and on all the values
  // that it read. Here any such difference changes the next token, and `reply` no longer holds.
  bool rounds_by_shape = false;

 private:
  struct Cached {
    TokenId token = 0;
    bool is_spoiled = false;
    std::uint64_t value = 0;
  };

  struct State {
    std::uint64_t tokens = 0;  // Their hash.
    std::uint64_t value = 0;
  };

  // A row that is yet to be sampled.
  struct Draw {
    StepSequence sequence;
    int position = 0;
    TokenId likeliest = 0;
    bool is_spoiled = false;
    int row = 0;  // Among its sequence's sampled ones.
    std::optional<TokenId> next_draft{};
  };

  // After the last token that was no draft, and after each draft.
  struct States {
    int position = 0;
    std::vector<State> list;
  };

  Cached& cached_at(std::span<const int> pages, int position) {
    return cache_.at(pages[position / kPageTokens] * kPageTokens + position % kPageTokens);
  }

  [[nodiscard]] TokenId token_after(std::uint64_t hash) const {
    return static_cast<TokenId>(hash % vocab_size_);
  }

  // The next token's logit is 1, and the others are 0.
  [[nodiscard]] std::vector<float> logits_for(TokenId token, bool is_spoiled) const {
    std::vector<float> logits(vocab_size_);
    logits[token] = is_spoiled ? NAN : 1;
    return logits;
  }

  // Greedily. So the lowest id wins where a bias or the mask rules the likeliest token out.
  TokenId sample(const Draw& draw, std::span<const MaskWord> mask, StepResult& result) {
    const std::vector<TokenBias>& biases = biases_[draw.sequence.slot];
    TokenId token = draw.likeliest;
    if (!biases.empty() || !mask.empty()) {
      std::vector<float> logits = logits_for(token, /*is_spoiled=*/false);
      token = sample_token(logits, {}, {}, draw.position, biases, mask);
    }
    result.sampled.push_back(draw.is_spoiled ? kNotFinite : token);
    if (const std::optional<int> top = draw.sequence.top_logprobs) {
      result.sampled_logprobs.push_back(
          logprobs_of(logits_for(draw.likeliest, draw.is_spoiled), token, *top));
    }
    return token;
  }

  void run(const StepSequence& sequence, std::uint64_t shape, StepResult& result) {
    const int end = sequence.position + static_cast<int>(sequence.tokens.size());
    ASSERT_LE(end, capacity_.context);
    ASSERT_EQ(std::ssize(sequence.pages), ceil_div(end, kPageTokens));
    ASSERT_LT(std::ranges::max(sequence.pages), capacity_.pages);
    if (sequence.tokens.size() == 1) {
      decoded.push_back(sequence.tokens.front());
    }
    const auto cached = [&](int position) -> Cached& {
      return cached_at(sequence.pages, position);
    };
    std::uint64_t hash = 0;
    std::uint64_t value = 0;
    bool is_spoiled = false;
    for (int position = 0; position < sequence.position; ++position) {
      hash = random_bits(hash, cached(position).token);
      value = random_bits(value, cached(position).value);
      is_spoiled |= cached(position).is_spoiled;
    }
    States& states = states_.at(sequence.slot);
    if (is_recurrent_ && sequence.position > 0) {
      const State& state = states.list.at(sequence.position - states.position);
      ASSERT_EQ(state.tokens, hash) << "at position " << sequence.position;
      value = random_bits(value, state.value);
    }
    states = {end - sequence.drafts, {}};
    std::vector<TokenId> fed(sequence.tokens.begin(), sequence.tokens.end());
    fed[0] = fed[0] == kLastSampled ? last_sampled_.at(sequence.slot) : fed[0];
    is_spoiled |= damaged_token && std::ranges::count(fed, *damaged_token) > 0;
    int position = sequence.position;
    for (const TokenId token : fed) {
      hash = random_bits(hash, token);
      value = rounds_by_shape ? random_bits(random_bits(value, shape), hash) : hash;
      const int row = position - sequence.position;
      cached(position++) = {token, is_spoiled, value};
      if (row < sequence.scored_rows()) {
        result.scores.push_back(logprobs_of(logits_for(token_after(value), is_spoiled),
                                            sequence.token_after(row),
                                            sequence.top_logprobs.value_or(0)));
      }
      if (sequence.output == StepOutput::logits) {
        const std::vector<float> logits = logits_for(token_after(value), is_spoiled);
        result.logits.insert(result.logits.end(), logits.begin(), logits.end());
      }
      if (position >= states.position) {
        states.list.push_back({hash, value});
      }
      if (position >= states.position && sequence.output == StepOutput::sample) {
        draws_.push_back({sequence, position - 1, token_after(value), is_spoiled,
                          position - states.position,
                          position < end ? std::optional(fed[row + 1]) : std::nullopt});
      }
    }
  }

  Capacity capacity_;
  int vocab_size_;
  bool is_recurrent_;
  std::vector<Cached> cache_;
  std::vector<States> states_;  // [slots]
  std::map<int, TokenId> last_sampled_;
  std::map<int, std::vector<TokenBias>> biases_;
  std::vector<Draw> draws_;  // Of a step that waits for its masks.
  std::deque<StepResult> results_;
  BackendReport report_;
};

}  // namespace moerun
