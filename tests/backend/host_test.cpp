// What backends do on the host: sampling, the step's bookkeeping, and q8's scales.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "backend/host_backend.h"
#include "backend/host_cache_codes.h"
#include "backend/host_sampling.h"

namespace moerun {
namespace {

using Logits = std::vector<float>;
using Tokens = std::vector<TokenId>;

TokenId draw(Logits logits, const SamplingRule& rule, int position = 0,
             const std::vector<TokenUse>& uses = {}) {
  return sample_token(logits, uses, rule, position);
}

// The rule as sampling.h words it, in quadratic time.
TokenId draw_by_the_letter(const Logits& logits, const SamplingRule& rule, int position) {
  const float largest = std::ranges::max(logits);
  const auto weight = [&](float logit) { return std::exp((logit - largest) / rule.temperature); };
  const auto in_top_k = [&](float logit) {
    return rule.top_k == 0 ||
           std::ranges::count_if(logits, [&](float other) { return other > logit; }) < rule.top_k;
  };
  const auto mass_above = [&](float floor) {
    double mass = 0;
    for (const float logit : logits) {
      mass += logit > floor && in_top_k(logit) ? weight(logit) : 0;
    }
    return mass;
  };
  const double total = mass_above(-HUGE_VALF);
  TokenId winner = -1;
  double best = -HUGE_VAL;
  for (TokenId token = 0; token < std::ssize(logits); ++token) {
    const float logit = logits[token];
    const double score = logit / rule.temperature + gumbel_noise(rule.seed, position, token);
    if (score > best && in_top_k(logit) && mass_above(logit) < rule.top_p * total &&
        weight(logit) >= rule.min_p) {
      best = score;
      winner = token;
    }
  }
  return winner;
}

// Probabilities of 0.1, 0.4, 0.2 and 0.3 at temperature 1.
void expect_frequencies(const SamplingRule& rule, const std::vector<double>& weights) {
  constexpr int kDraws = 20000;
  const Logits logits{0, std::log(4.0F), std::log(2.0F), std::log(3.0F)};
  std::vector<int> counts(logits.size());
  for (int position = 0; position < kDraws; ++position) {
    ++counts.at(draw(logits, rule, position));
  }
  const double total = weights[0] + weights[1] + weights[2] + weights[3];
  for (std::size_t token = 0; token < counts.size(); ++token) {
    const double share = weights[token] / total;
    const double deviation = std::sqrt(kDraws * share * (1 - share));
    EXPECT_NEAR(counts[token], kDraws * share, 4 * deviation) << "token " << token;
  }
}

TEST(Sampling, GreedyTakesTheLowestIdOfATie) {
  EXPECT_EQ(draw({-3, 5, 2, 5}, {}), 1);
  EXPECT_EQ(draw({-3, -4, -1}, {}), 2);
  EXPECT_EQ(draw({-0.0F, 0.0F}, {}), 0);
}

TEST(Sampling, NothingIsDrawnFromLogitsThatAreNotFinite) {
  for (const float bad : {std::numeric_limits<float>::quiet_NaN(), HUGE_VALF, -HUGE_VALF}) {
    for (const float temperature : {0.0F, 1.0F}) {
      EXPECT_EQ(draw({bad, 1, 2}, {.temperature = temperature}), kNotFinite);
      EXPECT_EQ(draw({1, 2, bad}, {.temperature = temperature}), kNotFinite);
    }
  }
}

TEST(Sampling, DrawsFollowTheKeptProbabilities) {
  expect_frequencies({.temperature = 1}, {1, 4, 2, 3});
  expect_frequencies({.temperature = 0.5F}, {1, 16, 4, 9});
  expect_frequencies({.temperature = 1, .top_k = 2}, {0, 4, 0, 3});
  expect_frequencies({.temperature = 1, .top_k = 99}, {1, 4, 2, 3});
  expect_frequencies({.temperature = 1, .top_p = 0.75F}, {0, 4, 2, 3});
  // After top_k the best two hold 7/9, which is more than top_p.
  expect_frequencies({.temperature = 1, .top_k = 3, .top_p = 0.75F}, {0, 4, 0, 3});
  expect_frequencies({.temperature = 1, .min_p = 0.4F}, {0, 4, 2, 3});
  expect_frequencies({.temperature = 1, .top_p = 0}, {0, 1, 0, 0});
  expect_frequencies({.temperature = 1e-40F}, {0, 1, 0, 0});
}

TEST(Sampling, AgreesWithTheWordingOfTheRuleWhenLogitsTie) {
  for (int trial = 0; trial < 3000; ++trial) {
    Logits logits(1 + trial % 37);
    for (std::size_t token = 0; token < logits.size(); ++token) {
      logits[token] = static_cast<float>(random_bits(trial, token) % 12) * 0.5F - 3;
    }
    const SamplingRule rule{.temperature = 0.2F + 2 * random_unit(trial, 100),
                            .top_k = static_cast<int>(random_bits(trial, 101) % 9),
                            .top_p = trial % 3 == 0 ? 1 : random_unit(trial, 102),
                            .min_p = trial % 2 == 0 ? 0 : random_unit(trial, 103),
                            .seed = random_bits(trial, 104)};
    ASSERT_EQ(draw(logits, rule, trial), draw_by_the_letter(logits, rule, trial)) << trial;
  }
}

TEST(Sampling, PenaltiesTellThePromptFromTheReply) {
  EXPECT_EQ(draw({3, 2}, {.repetition_penalty = 2}, 0, {kUsedInPrompt, 0}), 1);
  EXPECT_EQ(draw({-2, -3}, {.repetition_penalty = 2}, 0, {kUsedInReply, 0}), 1);
  EXPECT_EQ(draw({3, 2}, {.presence_penalty = 2}, 0, {kUsedInPrompt, 0}), 0);
  EXPECT_EQ(draw({3, 2}, {.presence_penalty = 2}, 0, {kUsedInReply, 0}), 1);
  EXPECT_EQ(draw({3, 2}, {.frequency_penalty = 0.4F}, 0, {2 * kUsedInReply, 0}), 0);
  EXPECT_EQ(draw({3, 2}, {.frequency_penalty = 0.4F}, 0, {3 * kUsedInReply, 0}), 1);
}

// Of three tokens, it gives a logit of 1 to the one after its input.
class CountingBackend : public HostBackend {
 public:
  CountingBackend() : HostBackend(3, {64, 3, 3, 8}, {}) {}

  void copy_slot(int /*from*/, int /*to*/) override {}
  void copy_page(int /*from*/, int /*to*/) override {}

 private:
  void forward(std::span<const HostRow> rows, std::span<const int> outputs,
               std::span<float> logits) override {
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      logits[index * 3 + (rows[outputs[index]].token + 1) % 3] = 1;
    }
    record_routing(MoePath::grouped, std::vector{5, 0, 5, 2});
  }

  // Guesses as the model does.
  void forward_draft_head(std::span<const HostRow> rows, std::span<float> logits) override {
    for (std::size_t index = 0; index < rows.size(); ++index) {
      logits[index * 3 + (rows[index].token + 1) % 3] = 1;
    }
  }
};

TEST(HostBackend, FeedsEachDraftToTheHeadForTheNext) {
  CountingBackend backend;
  const std::vector<Proposal> proposals{{0, 5, 0, 1, {}}, {2, 9, 1, 4, {}}};
  EXPECT_EQ(backend.propose(proposals, nullptr), (std::vector<Tokens>{{1}, {2, 0, 1, 2}}));
}

StepSequence part(int slot, const Tokens& tokens, StepOutput output) {
  return {slot, 0, tokens, {}, output};
}

TEST(HostBackend, SortsOutAStepOfMixedOutputs) {
  CountingBackend backend;
  backend.submit(std::vector{part(2, {0, 1}, StepOutput::sample), part(0, {1}, StepOutput::none),
                             part(1, {2, 0}, StepOutput::logits)});
  backend.submit(std::vector{part(2, {kLastSampled}, StepOutput::sample)});
  const StepResult first = backend.collect();
  EXPECT_EQ(first.sampled, Tokens{2});
  EXPECT_EQ(first.logits, (Logits{1, 0, 0, 0, 1, 0}));
  EXPECT_EQ(backend.collect().sampled, Tokens{0});
  const BackendReport report = backend.report();
  EXPECT_EQ(report.moe_path, MoePath::grouped);
  EXPECT_EQ(report.routed_blocks, 2);
  EXPECT_EQ(report.distinct_experts, 6);
  EXPECT_GT(report.peak_memory_bytes, 0);
}

TEST(HostBackend, ASlotPenalizesItsReplyUntilItBeginsAgain) {
  CountingBackend backend;
  const auto sample = [&] {
    backend.submit(std::vector{part(0, {0}, StepOutput::sample)});
    return backend.collect().sampled.at(0);
  };
  for (int reply = 0; reply < 2; ++reply) {
    backend.begin_sampling(0, {.presence_penalty = 5}, {Tokens{1}}, {});
    EXPECT_EQ((Tokens{sample(), sample(), sample()}), (Tokens{1, 0, 2}));
  }
}

TEST(CacheCodes, TheChosenScaleErrsLessThanTheSmallest) {
  double chosen = 0;
  double smallest = 0;
  for (int seed = 0; seed < 500; ++seed) {
    std::vector<float> group(kCacheGroup);
    for (int i = 0; i < kCacheGroup; ++i) {
      group[i] = random_unit(seed, 2 * i) - random_unit(seed, 2 * i + 1);
    }
    const auto error_with = [&](float scale) {
      double squares = 0;
      for (const float value : group) {
        squares += std::pow(value - cache_code(value, scale) * scale, 2);
      }
      return squares;
    };
    const float largest = std::max(std::ranges::max(group), -std::ranges::min(group));
    chosen += error_with(group_scale(group));
    smallest += error_with(cache_scale(largest, 0));
  }
  EXPECT_LT(chosen, 0.87 * smallest);
}

// The squared error of a group's products with its guide, on average.
double error_along_guide(bool is_guided) {
  constexpr int kGroups = 500;
  double squares = 0;
  for (int seed = 0; seed < kGroups; ++seed) {
    std::vector<float> group(kCacheGroup);
    std::vector<float> guide(kCacheGroup);
    for (int i = 0; i < kCacheGroup; ++i) {
      group[i] = random_unit(seed, 3 * i) - random_unit(seed, 3 * i + 1);
      guide[i] = random_unit(seed, 3 * i + 2) - 0.5F;
    }
    const float scale = is_guided ? group_scale(group, guide) : group_scale(group);
    double product = 0;
    for (int i = 0; i < kCacheGroup; ++i) {
      product += (group[i] - cache_code(group[i], scale) * scale) * guide[i];
    }
    squares += product * product;
  }
  return squares / kGroups;
}

TEST(CacheCodes, AKeyErrsLittleAlongItsGuide) {
  EXPECT_LT(error_along_guide(true), 0.2 * error_along_guide(false));
}

TEST(CacheCodes, AGuideIsTheSumOfTheFirstEightQueries) {
  EXPECT_EQ(guide_of(Logits{1, 2, 10, 20}, 2), (Logits{11, 22}));
  EXPECT_EQ(guide_of(Logits(9, 1), 1), Logits{8});
}

TEST(CacheCodes, AGuideOfZerosGuidesNothing) {
  const Logits group{0.3, -0.71, 0.05, 0.9};
  EXPECT_EQ(group_scale(group, Logits(4)), group_scale(group));
}

TEST(CacheCodes, ZerosAndValuesThatAreNotFiniteKeepTheirScale) {
  EXPECT_EQ(group_scale(Logits{0, 0}), 0);
  EXPECT_TRUE(std::isinf(group_scale(Logits{1, INFINITY})));
  EXPECT_TRUE(std::isnan(group_scale(Logits{NAN, 1})));
}

}  // namespace
}  // namespace moerun
