// What a backend draws, against the words of sampling.h applied to that backend's own logits.
#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <limits>

#include "conformance/harness.h"
#include "model/load.h"

namespace moerun::conformance {
namespace {

constexpr int kHidden = 64;
constexpr int kLargeVocab = 151'937;
constexpr int kDraws = 12;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

const std::vector<SamplingRule> kRules{
    {},
    {.temperature = 1, .seed = 1},
    {.temperature = 1.5F, .top_k = 3, .seed = 2},
    {.temperature = 2, .top_k = 5000, .seed = 3},
    {.temperature = 0.5F, .top_p = 0.6F, .seed = 4},
    {.temperature = 2, .top_p = 0.5F, .seed = 5},
    {.temperature = 1, .min_p = 0.3F, .seed = 6},
    {.temperature = 3, .top_k = 20, .top_p = 0.4F, .min_p = 0.05F, .seed = ~0ULL},
    {.temperature = 1, .top_k = 2 * kLargeVocab, .top_p = 1e-6F, .seed = 7},
    {.repetition_penalty = 1.1F},
    {.presence_penalty = 0.8F},
    {.frequency_penalty = 0.3F},
    {0.7F, 4, 0.9F, 0.01F, 1.05F, 0.2F, 0.1F, 8},
};

// The smallest logit that the rule keeps.
float lowest_kept(std::vector<float> logits, const SamplingRule& rule) {
  const float largest = std::ranges::max(logits);
  const auto weight = [&](float logit) {
    return std::exp(static_cast<double>(logit - largest) / rule.temperature);
  };
  if (rule.top_k > 0 && rule.top_k < std::ssize(logits)) {
    std::ranges::nth_element(logits, logits.begin() + rule.top_k - 1, std::greater());
    std::erase_if(logits, [kth = logits[rule.top_k - 1]](float logit) { return logit < kth; });
  }
  std::ranges::sort(logits, std::greater());
  double total = 0;
  for (const float logit : logits) {
    total += weight(logit);
  }
  double larger = 0;
  float lowest = largest;
  for (const float logit : logits) {
    if ((rule.top_p < 1 && larger >= rule.top_p * total) || weight(logit) < rule.min_p) {
      break;
    }
    lowest = logit;
    larger += weight(logit);
  }
  return lowest;
}

// One slot's replies to the same logits, over and over.
class Drawer {
 public:
  Drawer(std::span<const float> logits, const SamplingRule& rule)
      : logits_(logits), rule_(rule), uses_(logits.size()) {
    // A prompt of the likeliest token, twice, makes the penalties matter from the first draw.
    prompt_.assign(2, static_cast<TokenId>(std::ranges::max_element(logits) - logits.begin()));
    uses_[prompt_[0]] = kUsedInPrompt;
  }

  [[nodiscard]] std::span<const TokenId> prompt() const { return prompt_; }

  // `additions` is what biases and a mask add to each logit, or empty.
  TokenId draw(int position, std::span<const float> additions = {}) {
    std::vector<float> scores(logits_.size());
    for (std::size_t token = 0; token < scores.size(); ++token) {
      scores[token] = penalized(logits_[token], uses_[token], rule_) +
                      (additions.empty() ? 0 : additions[token]);
    }
    if (rule_.temperature > 0) {
      if (!lowest_ || rule_.penalizes() || !additions.empty()) {
        lowest_ = lowest_kept(scores, rule_);
      }
      for (TokenId token = 0; token < std::ssize(scores); ++token) {
        float& score = scores[token];
        score = score < *lowest_
                    ? -kInfinity
                    : score / rule_.temperature + gumbel_noise(rule_.seed, position, token);
      }
    }
    const auto winner = static_cast<TokenId>(std::ranges::max_element(scores) - scores.begin());
    uses_[winner] += kUsedInReply;
    return winner;
  }

 private:
  std::span<const float> logits_;
  SamplingRule rule_;
  std::vector<TokenUse> uses_;
  std::vector<TokenId> prompt_;
  std::optional<float> lowest_;
};

// Logits that depend on the last token alone, with a deviation of 3.
ModelDescription sampling_model(int vocab_size, const MatrixPtr& head) {
  ModelDescription model = silent_model(kHidden, kHidden);
  model.vocab_size = vocab_size;
  model.embedding = random_matrix({1, vocab_size, kHidden}, kQ4, 41);
  model.embedding_scale = 1;
  model.final_norm = random_norm(kHidden, 42);
  model.head.weight = head;
  model.logit_scale = 3;
  return model;
}

// Runs the rules side by side, a slot each, on a token that stays the same.
void check_rules(Backend& backend, std::span<const SamplingRule> rules) {
  const std::vector<int> numbers = first_numbers(static_cast<int>(rules.size()));
  std::vector<StepSequence> step(rules.size());
  for (const int& slot : numbers) {
    step[slot] = {slot, 0, {&slot, 1}, {&slot, 1}, StepOutput::logits};
  }
  const std::vector<float> logits = run_step(backend, step).logits;
  ASSERT_EQ(logits.size(), rules.size() * kLargeVocab);
  std::vector<Drawer> drawers;
  for (const int slot : numbers) {
    drawers.emplace_back(std::span(logits).subspan(slot * kLargeVocab, kLargeVocab), rules[slot]);
    backend.begin_sampling(slot, rules[slot], {drawers.back().prompt()}, {});
  }
  for (int position = 1; position <= kDraws; ++position) {
    std::vector<TokenId> expected;
    for (const int slot : numbers) {
      step[slot].position = position;
      step[slot].output = StepOutput::sample;
      expected.push_back(drawers[slot].draw(position));
    }
    ASSERT_EQ(run_step(backend, step).sampled, expected) << "at position " << position;
  }
}

Capacity one_page_each(int slots) {
  return {kPageTokens, slots, slots, kPageTokens};
}

TEST_P(Conformance, SamplingFollowsEveryRule) {
  const MatrixPtr head = random_matrix({1, kLargeVocab, kHidden}, kQ8, 43);
  const auto backend =
      load(sampling_model(kLargeVocab, head), one_page_each(static_cast<int>(kRules.size())));
  check_rules(*backend, kRules);
  for (std::size_t index = 0; index < kRules.size(); ++index) {
    SCOPED_TRACE("rule " + std::to_string(index) + " alone, in a slot that was used");
    check_rules(*backend, {&kRules[index], 1});
  }
}

// Each logit appears over two thousand times.
TEST_P(Conformance, SamplingKeepsTiesTogether) {
  const MatrixPtr head = selector_matrix({1, kLargeVocab, kHidden}, kBf16);
  const auto backend = load(sampling_model(kLargeVocab, head), one_page_each(5));
  check_rules(*backend, std::span(kRules).first(5));
}

constexpr int kSmallVocab = 9001;

// A backend with one slot, and the logits that it gives for each of the first tokens.
struct SmallSampler {
  explicit SmallSampler(const Conformance& target,
                        const MatrixPtr& head = random_matrix({1, kSmallVocab, kHidden}, kQ8, 43))
      : backend(target.load(sampling_model(kSmallVocab, head), one_page_each(1))) {}

  [[nodiscard]] StepSequence feed(std::span<const TokenId> tokens, int position,
                                  StepOutput output) const {
    return {0, position, tokens, {&page, 1}, output};
  }
  [[nodiscard]] StepResult run(const StepSequence& sequence) const {
    return run_step(*backend, {&sequence, 1});
  }

  std::unique_ptr<Backend> backend;
  int page = 0;
};

void expect_logprobs(const std::optional<Logprobs>& got, std::span<const float> logits,
                     TokenId chosen, int top) {
  std::vector<int> order = first_numbers(static_cast<int>(logits.size()));
  std::ranges::stable_sort(order, std::greater(), [&](int token) { return logits[token]; });
  double mass = 0;
  for (const float logit : logits) {
    mass += std::exp(double{logit});
  }
  ASSERT_TRUE(got.has_value());
  EXPECT_NEAR(got->chosen, logits[chosen] - std::log(mass), 1e-4);
  ASSERT_EQ(std::ssize(got->top), top);
  for (int rank = 0; rank < top; ++rank) {
    EXPECT_EQ(got->top[rank].token, order[rank]) << "at rank " << rank;
    EXPECT_NEAR(got->top[rank].logprob, logits[order[rank]] - std::log(mass), 1e-4);
  }
}

TEST_P(Conformance, SamplingWithBiasesAndMasksLeavesLogprobsRaw) {
  const SmallSampler sampler(*this);
  const std::array<TokenId, 1> fed{5};
  const std::vector<float> logits = sampler.run(sampler.feed(fed, 0, StepOutput::logits)).logits;
  const auto best = static_cast<TokenId>(std::ranges::max_element(logits) - logits.begin());
  const std::vector<TokenBias> biases{{best, 3}, {kSmallVocab - 1, 9}, {best, kBanningBias, 3}};
  for (const SamplingRule& rule : kRules) {
    Drawer drawer(logits, rule);
    sampler.backend->begin_sampling(0, rule, {drawer.prompt()}, biases);
    // One token in so many is allowed.
    for (int position = 1; const int rarity : {1, 2, 1, 2000, 7}) {
      std::vector<MaskWord> mask(mask_words(kSmallVocab));
      std::vector<float> additions(kSmallVocab, -kInfinity);
      for (TokenId token = position % rarity; token < kSmallVocab; token += rarity) {
        mask[token / kMaskWordBits] |= 1U << token % kMaskWordBits;
        additions[token] = 0;
      }
      for (const TokenBias& bias : biases) {
        additions[bias.token] += position < bias.end_position ? bias.bias : 0;
      }
      StepSequence sequence = sampler.feed(fed, position, StepOutput::sample);
      sequence.is_masked = rarity > 1;
      sequence.top_logprobs = 3;
      sampler.backend->submit({&sequence, 1});
      if (sequence.is_masked) {
        sampler.backend->apply_masks(mask);
      }
      const StepResult result = sampler.backend->collect();
      ASSERT_EQ(result.sampled, std::vector{drawer.draw(position, additions)}) << position;
      expect_logprobs(result.sampled_logprobs.at(0), logits, result.sampled[0], 3);
      ++position;
    }
  }
}

TEST_P(Conformance, SamplingUnderAMaskOfOneBannedTokenOrOfNone) {
  const SmallSampler sampler(*this);
  const std::array<TokenId, 1> fed{5};
  StepSequence sequence = sampler.feed(fed, 0, StepOutput::sample);
  sequence.is_masked = true;
  for (const SamplingRule& rule : kRules) {
    sampler.backend->begin_sampling(0, rule, {}, std::array{TokenBias{2, kBanningBias}});
    for (const auto& [word, expected] : {std::pair(4U, 2), {0U, kNotFinite}}) {
      std::vector<MaskWord> mask(mask_words(kSmallVocab));
      mask[0] = word;
      sampler.backend->submit({&sequence, 1});
      sampler.backend->apply_masks(mask);
      EXPECT_EQ(sampler.backend->collect().sampled, std::vector{expected});
    }
  }
}

// The selector repeats each logit, so the best are ties that few threads share.
TEST_P(Conformance, SamplingScoresAPrompt) {
  for (const MatrixPtr& head : {random_matrix({1, kSmallVocab, kHidden}, kQ8, 43),
                                selector_matrix({1, kSmallVocab, kHidden}, kBf16)}) {
    const SmallSampler sampler(*this, head);
    const std::vector<TokenId> tokens = random_tokens(13, kSmallVocab, 3);
    const auto fed = std::span(tokens).first(12);
    const std::vector<float> logits = sampler.run(sampler.feed(fed, 0, StepOutput::logits)).logits;
    StepSequence sequence = sampler.feed(fed, 0, StepOutput::none);
    sequence.top_logprobs = kMaxTopLogprobs;
    sequence.scores_tokens = true;
    sequence.next_token = tokens.back();
    const StepResult result = sampler.run(sequence);
    ASSERT_EQ(result.scores.size(), fed.size());
    for (std::size_t row = 0; row < fed.size(); ++row) {
      expect_logprobs(result.scores[row], std::span(logits).subspan(row * kSmallVocab, kSmallVocab),
                      tokens[row + 1], kMaxTopLogprobs);
    }
    sampler.backend->begin_sampling(0, {}, {}, {});
    sequence.output = StepOutput::sample;
    const StepResult ending = sampler.run(sequence);
    EXPECT_EQ(ending.scores.size(), fed.size() - 1);
    EXPECT_EQ(ending.sampled_logprobs.size(), 1U);
  }
}

// The logits are the head's bias alone, so that no kernel's rounding can change a draw.
TEST_P(Conformance, SamplingGivesTheSameTokensWithDrafts) {
  constexpr int kDrafts = 3;
  ModelDescription model = sampling_model(kSmallVocab, zero_matrix({1, kSmallVocab, kHidden}));
  model.head.bias = random_values(kSmallVocab, 1, 44);
  const auto backend = load(model, one_page_each(1));
  const int zero = 0;
  const StepSequence first{0, 0, {&zero, 1}, {&zero, 1}, StepOutput::logits};
  const std::vector<float> logits = run_step(*backend, {&first, 1}).logits;
  for (const SamplingRule& rule : kRules) {
    Drawer drawer(logits, rule);
    std::vector<TokenId> reply{0};
    for (int position = 0; position < 16; ++position) {
      reply.push_back(drawer.draw(position));
    }
    backend->begin_sampling(0, rule, {drawer.prompt()}, {});
    for (int position = 0; const int kept : {2, 0, 3, 1, 0}) {
      std::vector<TokenId> fed(reply.begin() + position, reply.begin() + position + 1 + kDrafts);
      fed[0] = position == 0 ? 0 : kLastSampled;
      if (kept < kDrafts) {
        fed[kept + 1] = (fed[kept + 1] + 1) % kSmallVocab;
      }
      const StepSequence sequence{0, position, fed, {&zero, 1}, StepOutput::sample, kDrafts};
      const std::vector<TokenId> sampled = run_step(*backend, {&sequence, 1}).sampled;
      ASSERT_EQ(std::ssize(sampled), kDrafts + 1);
      for (int row = 0; row <= kept; ++row) {
        ASSERT_EQ(sampled[row], reply[++position]) << "at position " << position;
      }
    }
  }
}

// The likeliest token is always kStride after the last one.
constexpr int kStride = 7;

ModelDescription counting_model() {
  ModelDescription model =
      sampling_model(kHidden, selector_matrix({1, kHidden, kHidden}, kQ4, kHidden - kStride));
  model.embedding = selector_matrix({1, kHidden, kHidden}, kBf16);
  return model;
}

TEST_P(Conformance, SamplingFeedsAStepThatWasQueuedAhead) {
  const auto backend = load(counting_model(), one_page_each(3));
  const std::array pages{2, 0};
  const std::array<TokenId, 3> prompt{9, 30, 1};
  for (const int slot : {2, 0}) {
    backend->begin_sampling(slot, {}, {}, {});
  }
  std::vector<StepSequence> step{
      {2, 0, prompt, {&pages[0], 1}, StepOutput::sample},
      {0, 0, std::span(prompt).first(1), {&pages[1], 1}, StepOutput::sample}};
  backend->submit(step);
  for (int round = 1; round <= 20; ++round) {
    for (StepSequence& sequence : step) {
      sequence.position += static_cast<int>(sequence.tokens.size());
      sequence.tokens = {&kLastSampled, 1};
    }
    std::swap(step[0], step[1]);
    backend->submit(step);
    std::vector<TokenId> expected{(1 + round * kStride) % kHidden, (9 + round * kStride) % kHidden};
    if (round % 2 == 0) {
      std::swap(expected[0], expected[1]);
    }
    ASSERT_EQ(backend->collect().sampled, expected) << "in round " << round;
  }
  EXPECT_EQ(backend->collect().sampled.size(), 2U);
}

TEST_P(Conformance, SamplingGoesOnFromTheLastDraftThatIsKept) {
  const auto backend = load(counting_model(), one_page_each(1));
  const int page = 0;
  const std::array<TokenId, 4> fed{1, 1 + kStride, 30, 30 + kStride};
  for (const std::optional<int> simulated : {std::optional<int>(), {0}, {3}}) {
    backend->begin_sampling(0, {}, {}, {});
    const StepSequence drafted{0, 0, fed, {&page, 1}, StepOutput::sample, 3, simulated};
    run_step(*backend, {&drafted, 1});
    const int kept = simulated.value_or(1);
    const StepSequence next{0, 1 + kept, {&kLastSampled, 1}, {&page, 1}, StepOutput::sample};
    EXPECT_EQ(run_step(*backend, {&next, 1}).sampled, std::vector{fed[kept] + 2 * kStride});
  }
}

TEST_P(Conformance, SamplingAmongOtherOutputs) {
  const auto backend = load(counting_model(), one_page_each(5));
  const std::vector<int> numbers = first_numbers(kHidden);
  const std::array outputs{StepOutput::sample, StepOutput::logits, StepOutput::none,
                           StepOutput::sample, StepOutput::logits};
  std::vector<StepSequence> step;
  for (int index = 0; index < 5; ++index) {
    backend->begin_sampling(4 - index, {}, {}, {});
    step.push_back({4 - index, 0, std::span(numbers).subspan(10 * index, 2 + index),
                    std::span(numbers).subspan(index, 1), outputs[index]});
  }
  const StepResult result = run_step(*backend, step);
  EXPECT_EQ(result.sampled, (std::vector{1 + kStride, 34 + kStride}));
  std::vector<TokenId> inputs;
  for (auto row = result.logits.begin(); result.logits.end() - row >= kHidden; row += kHidden) {
    inputs.push_back(static_cast<TokenId>(std::max_element(row, row + kHidden) - row) - kStride);
  }
  EXPECT_EQ(inputs, (std::vector{10, 11, 12, 40, 41, 42, 43, 44, 45}));
}

TEST_P(Conformance, SamplingReportsOneLogitThatIsNotFinite) {
  for (const float bad : {std::numeric_limits<float>::quiet_NaN(), kInfinity, -kInfinity}) {
    constexpr int kVocab = 5003;
    ModelDescription model = sampling_model(kVocab, random_matrix({1, kVocab, kHidden}, kQ4, 43));
    model.head.bias.resize(kVocab);
    model.head.bias[kVocab - 2] = bad;
    const auto backend = load(model, one_page_each(1));
    const int zero = 0;
    const StepSequence sequence{0, 0, {&zero, 1}, {&zero, 1}, StepOutput::sample};
    for (const SamplingRule& rule : kRules) {
      backend->begin_sampling(0, rule, {}, {});
      EXPECT_EQ(run_step(*backend, {&sequence, 1}).sampled, std::vector{kNotFinite}) << bad;
    }
  }
}

// Quantized activations and the choice of experts must neither hide a NaN nor trip over it.
TEST_P(Conformance, SamplingReportsANanForItsOwnSequenceAlone) {
  ModelDescription model = counting_model();
  std::vector<float> embedding(kHidden * kHidden);
  embedding[3] = std::numeric_limits<float>::quiet_NaN();
  embedding[kHidden + 1] = 1;
  model.embedding = matrix_of(embedding, kHidden);
  const Linear stack = random_linear({6, kHidden, kHidden}, kQ4, false, 44);
  feed_forward_branch(model).operation =
      RoutedExperts{random_linear({1, 6, kHidden}, kQ8, false, 45), RouterRule::softmax_of_chosen,
                    2, GatedMlp{stack, stack, stack, {}}};
  model.blocks.back().scale = 0.01F;
  const auto backend = load(model, one_page_each(2));
  const std::vector<int> numbers = first_numbers(2);
  for (const int length : {1, 20}) {
    const std::vector<TokenId> bad(length, 0);
    const std::vector<TokenId> good(length, 1);
    std::vector<StepSequence> step{{0, 0, bad, {&numbers[0], 1}, StepOutput::sample},
                                   {1, 0, good, {&numbers[1], 1}, StepOutput::sample}};
    backend->begin_sampling(0, {.presence_penalty = 1}, {}, {});
    backend->begin_sampling(1, {}, {}, {});
    backend->submit(step);
    step[0].position = length;
    step[0].tokens = {&kLastSampled, 1};
    backend->submit(std::span(step).first(1));
    EXPECT_EQ(backend->collect().sampled, (std::vector{kNotFinite, 1 + kStride}));
    EXPECT_EQ(backend->collect().sampled, std::vector{kNotFinite});
  }
}

// A greedy reply, with a step always queued, and the logits that follow it.
StepResult greedy_reply(Backend& backend, const std::vector<TokenId>& prompt, int tokens) {
  const int start = static_cast<int>(prompt.size());
  const std::vector<int> pages = first_numbers(capacity_for(start + tokens).pages);
  backend.begin_sampling(0, {}, {prompt}, {});
  StepSequence sequence{0, 0, prompt, pages, StepOutput::sample};
  backend.submit({&sequence, 1});
  std::vector<TokenId> reply;
  for (int index = 0; index < tokens; ++index) {
    const StepOutput output = index + 1 < tokens ? StepOutput::sample : StepOutput::logits;
    sequence = {0, start + index, {&kLastSampled, 1}, pages, output};
    backend.submit({&sequence, 1});
    reply.push_back(backend.collect().sampled.at(0));
  }
  return {reply, backend.collect().logits};
}

// At real sizes, where a GPU splits sums among blocks that finish in any order.
TEST_P(Conformance, AThousandGreedyTokensRepeatBitForBit) {
  if (!on_gpu()) {
    GTEST_SKIP() << "too slow for a CPU";
  }
  constexpr int kPrompt = 100;
  constexpr int kReply = 1000;
  for (const char* config : {"configs/qwen3.5-35b-a3b.json", "configs/granite-4.0-h-tiny.json"}) {
    SCOPED_TRACE(config);
    const ModelDescription model = load_synthetic(config, 4);
    const auto backend = load(model, capacity_for(kPrompt + kReply));
    const std::vector<TokenId> prompt = random_tokens(kPrompt, model.vocab_size, 1);
    const StepResult first = greedy_reply(*backend, prompt, kReply);
    for (int run = 1; run < 5; ++run) {
      const StepResult again = greedy_reply(*backend, prompt, kReply);
      EXPECT_EQ(again.sampled, first.sampled);
      EXPECT_TRUE(rows_agree(again.logits, first.logits, model.vocab_size, 0));
    }
  }
}

}  // namespace
}  // namespace moerun::conformance
