// Attention with keys and values in q8.
#include <algorithm>
#include <cmath>

#include "conformance/attention_case.h"

namespace moerun::conformance {
namespace {

TEST_P(Conformance, AttentionWithAQuantizedCache) {
  constexpr CacheType kType = CacheType::q8;
  const Schedule deep = then_one_by_one({{{0, 600}}, {{0, 3}}}, 2);
  for (const int size : {64, 128, 256, 512}) {
    check(*this, {.heads = 6, .head_size = size, .cache_type = kType});
    check(*this, {.head_size = size,
                  .sinks = true,
                  .gate = kBf16,
                  .cache_type = kType,
                  .keys_are_values = true,
                  .normed_values = true});
    check(*this, {.kv_heads = 1,
                  .head_size = size,
                  .cache_type = kType,
                  .schedule = deep,
                  .first_checked = 600});
  }
  check(*this, {.window = 70, .cache_type = kType, .schedule = round_a_ring()});
  check_after_nans(*this, subject_of(*this, {.heads = 4, .cache_type = kType}), alone());
}

// With keys and queries of these deviations, and the usual scores.
Subject subject_with_magnitudes(const Conformance& target, float of_keys, float of_queries) {
  Subject subject = subject_of(target, {.normed = true, .cache_type = CacheType::q8});
  Attention& attention = std::get<Attention>(mixer_branch(subject.model).operation);
  attention.key_norm->gain.assign(attention.head_size, of_keys);
  attention.query_norm->gain.assign(attention.head_size, of_queries);
  attention.scale /= of_keys * of_queries;
  return subject;
}

TEST_P(Conformance, QuantizedAttentionTakesKeysAndQueriesOfAnyUsualMagnitude) {
  for (const float of_keys : {1e-3F, 1e4F}) {
    for (const float of_queries : {1e-3F, 1e4F}) {
      check_schedule(*this, subject_with_magnitudes(*this, of_keys, of_queries), alone());
    }
  }
}

std::vector<float> logits_with(const Conformance& target, const ModelDescription& model,
                               const Schedule& schedule, CacheType type) {
  Capacity capacity = capacity_for(schedule);
  capacity.cache_type = type;
  return logits_of(*target.load(model, capacity), model, schedule);
}

// The engine reports such logits, and would draw tokens from merely wrong ones.
TEST_P(Conformance, QuantizedAttentionPastTheRangeOfF16GivesNans) {
  if (!on_gpu()) {
    GTEST_SKIP() << "only the GPU multiplies them in f16";
  }
  // A bias of equal elements is spread into one, eight times as large. Every score is then
  // negative, and so none turns an infinity into a NaN.
  for (const auto& [of_keys, of_queries] : {std::pair{1e4F, -1.0F}, std::pair{-1.0F, 1e4F}}) {
    // The portable tier's queries are f32.
    const bool overflows = of_keys > 0 || GetParam().tier != Tier::portable;
    ModelDescription model = model_of({.sinks = true, .rotary = false});
    Attention& attention = std::get<Attention>(mixer_branch(model).operation);
    attention.key.bias.assign(attention.key.weight->rows(), of_keys);
    attention.query.bias.assign(attention.query.weight->rows(), of_queries);
    for (const Schedule& schedule : {Schedule{{{0, 60}}}, then_one_by_one({{{0, 1}}}, 3)}) {
      EXPECT_EQ(std::isnan(logits_with(*this, model, schedule, CacheType::q8).back()), overflows);
    }
  }
}

// How far q8 moves the logits.
double error_of_q8(const Conformance& target, const ModelDescription& model,
                   const Schedule& schedule) {
  return relative_error(logits_with(target, model, schedule, CacheType::q8),
                        logits_with(target, model, schedule, CacheType::bf16));
}

// Each group of a value has the same large part: in one element, or shared by all. Rounded as it
// is, the first would take the coarser steps, and spread out, the second does.
TEST_P(Conformance, QuantizedAttentionSpreadsALargeElementOfAValue) {
  const auto error_with = [&](const Schedule& schedule, int large_elements) {
    ModelDescription model = model_of({.window = 2});
    Linear& value = std::get<Attention>(mixer_branch(model).operation).value;
    for (int row = 0; row < value.weight->rows(); ++row) {
      const bool is_large = row % kCacheGroup < large_elements;
      value.bias.push_back(is_large ? 50 / std::sqrt(static_cast<float>(large_elements)) : 0);
    }
    return error_of_q8(*this, model, schedule);
  };
  for (const Schedule& schedule : {Schedule{{{0, 60}}}, then_one_by_one({{{0, 1}}}, 59)}) {
    EXPECT_LT(error_with(schedule, 1), error_with(schedule, kCacheGroup));
  }
}

// If a KV head's queries are nearly one vector. With `sign` -1 every other one is its opposite, so
// that their sum guides nothing.
double error_with_like_queries(const Conformance& target, const AttentionCase& test, float sign) {
  constexpr float kBias = 8;
  constexpr float kSharper = 3;  // So that most of the error is from keys.
  ModelDescription model = model_of(test);
  Attention& attention = std::get<Attention>(mixer_branch(model).operation);
  attention.scale *= test.normed ? kSharper : kSharper / kBias;
  if (test.rotary) {
    constexpr float kFrequency = 0.05F;  // Little within a window, and much over a sequence.
    Rope rope = *attention.rope;
    std::ranges::fill(rope.frequencies, kFrequency);
    attention.rope = std::make_shared<Rope>(rope);
  }
  for (int head = 0; head < test.heads; ++head) {
    for (const float value :
         random_values(test.head_size, kBias, head / (test.heads / test.kv_heads))) {
      attention.query.bias.push_back(head % 2 == 0 ? value : sign * value);
    }
  }
  return error_of_q8(target, model, test.schedule);
}

TEST_P(Conformance, QuantizedKeysErrLessAlongTheirQueries) {
  const Schedule prefill{{{0, 60}}};
  for (const Schedule& schedule : {prefill, then_one_by_one({{{0, 1}}}, 59)}) {
    for (AttentionCase test :
         {AttentionCase{.heads = 12, .rotary = false}, AttentionCase{.heads = 60, .rotary = false},
          AttentionCase{.heads = 12, .normed = true}}) {
      test.kv_heads = 6;
      test.head_size = 128;
      test.window = 6;  // A short one gives many keys their turn as the best.
      test.schedule = schedule;
      EXPECT_LT(error_with_like_queries(*this, test, 1),
                0.8 * error_with_like_queries(*this, test, -1))
          << subject_of(*this, test).label << ", in " << schedule.size() << " steps";
    }
  }
}

}  // namespace
}  // namespace moerun::conformance
