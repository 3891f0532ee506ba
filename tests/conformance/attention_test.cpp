// Attention and its caches.
#include <algorithm>
#include <cmath>

#include "conformance/schedule.h"

namespace moerun::conformance {
namespace {

constexpr float kScoreDeviation = 1.5F;  // Sharp enough that single keys matter.
constexpr int kTemperaturePeriod = 20;

struct Case {
  int hidden = 128;
  int heads = 2;
  int kv_heads = 2;
  int head_size = 64;
  int window = 0;
  Format query = kBf16;
  Format key = query;
  Format value = query;
  Format output = query;
  bool biased = false;
  bool normed = false;
  bool sinks = false;
  int segment = 0;
  bool rotary = true;
  float temperature = 0;
  std::optional<Format> gate{};
  bool layer_norm = false;
  CacheType cache_type = CacheType::bf16;
  bool norms_span_heads = false;
  bool keys_are_values = false;
  bool normed_values = false;
  int still_pairs = 0;  // The last so many do not turn.
  Schedule schedule = alone();
  int first_checked = 0;  // The position before which no logits are asked for.
};

ModelDescription model_of(const Case& test) {
  ModelDescription model = silent_model(test.hidden, std::max(kScheduleVocab, test.hidden + 1));
  const int query_size = test.heads * test.head_size;
  const MatrixShape key_shape{1, test.kv_heads * test.head_size, test.hidden};
  Rope rope{.frequencies = {}, .amplitude = test.rotary ? 1.1F : 1};
  for (int pair = 0; pair < test.head_size / 2; ++pair) {
    rope.frequencies.push_back(std::pow(1e4F, -2.0F * pair / test.head_size));
  }
  std::fill_n(rope.frequencies.rbegin(), test.still_pairs, 0);
  Attention& attention = std::get<Attention>(mixer_branch(model).operation);
  attention.heads = test.heads;
  attention.kv_heads = test.kv_heads;
  attention.head_size = test.head_size;
  attention.window = test.window;
  attention.segment = test.segment;
  attention.rope = test.rotary ? std::make_shared<Rope>(rope) : nullptr;
  attention.temperature = test.temperature;
  attention.temperature_period = kTemperaturePeriod;
  const int periods = capacity_for(test.schedule).context / kTemperaturePeriod;
  const float hottest = 1 + test.temperature * std::log1p(static_cast<float>(periods));
  attention.scale = kScoreDeviation / std::sqrt(static_cast<float>(test.head_size)) /
                    (rope.amplitude * rope.amplitude * hottest);
  attention.query = random_linear({1, query_size, test.hidden}, test.query, test.biased, 21);
  attention.key = random_linear(key_shape, test.key, test.biased, 22);
  attention.value =
      test.keys_are_values ? Linear{} : random_linear(key_shape, test.value, test.biased, 23);
  attention.output = random_linear({1, test.hidden, query_size}, test.output, test.biased, 24);
  if (test.normed) {
    attention.query_norm = random_norm(test.norms_span_heads ? query_size : test.head_size, 25);
    attention.key_norm = random_norm(test.norms_span_heads ? key_shape.rows : test.head_size, 26);
    attention.query_norm->epsilon = 0.25F;
    attention.key_norm->epsilon = 0.125F;
  }
  if (test.normed_values) {
    attention.value_norm = Norm{random_norm(test.head_size, 31).gain, 0.5F};
  }
  for (int head = 0; test.sinks && head < test.heads; ++head) {
    attention.sinks.push_back(4 * random_unit(27, head));
  }
  if (test.gate) {
    attention.gate = random_linear({1, query_size, test.hidden}, *test.gate, test.biased, 29);
  }
  if (test.layer_norm) {
    std::vector<float> embedding = random_values(model.vocab_size * test.hidden, 1, 1);
    std::ranges::transform(embedding, embedding.begin(), [](float value) { return value + 1; });
    model.embedding = embedding_table(std::move(embedding), test.hidden);
    add_bias(mixer_branch(model).norm, 30);
  }
  return model;
}

Subject subject_of(const Conformance& target, const Case& test) {
  ::testing::Message label;
  label << test.heads << " heads of " << test.head_size << " over " << test.kv_heads << ", window "
        << test.window << ", segment " << test.segment << ", temperature " << test.temperature
        << ", q " << describe(test.query) << ", k " << describe(test.key)
        << (test.normed ? ", normed" : "") << (test.sinks ? ", sinks" : "")
        << (test.rotary ? "" : ", not rotary") << (test.norms_span_heads ? ", over all heads" : "")
        << (test.keys_are_values ? ", keys as values" : "")
        << (test.normed_values ? ", normed values" : "");
  // A score's error is the relative error of its probability. Queries, keys, values and
  // probabilities may each be rounded to 16 bits.
  std::vector<Product> products{
      {test.query, kScoreDeviation}, {test.key, kScoreDeviation}, {test.value}, {test.output}};
  if (test.gate) {
    label << ", gate " << describe(*test.gate);
    products.push_back({*test.gate, 0.5});  // The slope of a sigmoid, over its value.
  }
  // In q8 the largest of 32 values, about 2.4 deviations, becomes 127. That step has 11 times the
  // variance of bf16's, in keys and in values. The reference's cache stays bf16.
  const double roundings_of_cache = test.cache_type == CacheType::q8 ? 11 : 0;
  const double key_and_value = kScoreDeviation * kScoreDeviation + 1;
  return {label.GetString(), model_of(test),
          target.error_limit(products, (2 + roundings_of_cache) * key_and_value), test.cache_type};
}

void check(const Conformance& target, const Case& test) {
  check_schedule(target, subject_of(target, test), test.schedule, {0, test.first_checked});
}

// Two sequences, each long enough to go round a ring several times, and then a new one.
Schedule round_a_ring() {
  Schedule schedule;
  for (int round = 0; round < 9; ++round) {
    schedule.push_back({{0, 61}, {1, 1}});
    schedule.push_back({{0, 1}, {1, 1}});
    schedule.push_back({{0, 2}, {1, 59}});
  }
  schedule.push_back({{kSlots, 5}, {1, 1}});
  schedule.push_back({{kSlots, 1}});
  return schedule;
}

TEST_P(Conformance, AttentionOfEveryShape) {
  for (const int head_size : {64, 128, 256}) {
    for (const int group : {1, 3, 8, 12}) {
      check(*this, {.heads = 2 * group, .head_size = head_size});
    }
  }
}

TEST_P(Conformance, AttentionWithUnusualHeads) {
  if (on_gpu()) {
    GTEST_SKIP() << "the GPU has kernels for the usual head sizes alone";
  }
  check(*this, {.heads = 4, .head_size = 40, .normed = true});
  check(*this, {.heads = 71, .kv_heads = 1, .head_size = 6});
}

TEST_P(Conformance, AttentionWithNormsSinksAndBiases) {
  for (const int head_size : {64, 128, 256}) {
    check(*this, {.heads = 6, .head_size = head_size, .normed = true});
    check(*this, {.heads = 6, .head_size = head_size, .biased = true, .sinks = true});
  }
}

TEST_P(Conformance, AttentionWhosePairsDoNotAllTurn) {
  check(*this, {.heads = 6, .head_size = 128, .still_pairs = 40});
}

TEST_P(Conformance, AttentionWithNormsOverAllHeads) {
  check(*this, {.heads = 12,
                .head_size = 128,
                .normed = true,
                .norms_span_heads = true,
                .schedule = mixed()});
  check(*this, {.heads = 3, .kv_heads = 1, .query = kQ4, .normed = true, .norms_span_heads = true});
}

TEST_P(Conformance, AttentionWithNormedValues) {
  check(*this, {.heads = 6,
                .kv_heads = 3,
                .head_size = 256,
                .window = 40,
                .normed = true,
                .normed_values = true,
                .schedule = mixed()});
}

TEST_P(Conformance, AttentionWhoseKeysServeAsValues) {
  check(*this, {.heads = 6, .normed = true, .gate = kQ8, .keys_are_values = true});
  check(*this, {.heads = 6, .normed = true, .keys_are_values = true, .normed_values = true});
}

TEST_P(Conformance, AttentionWithHeadsOf512) {
  check(*this, {.heads = 6, .head_size = 512, .schedule = mixed()});
  check(*this, {.heads = 16,
                .head_size = 512,
                .query = kQ4,
                .normed = true,
                .keys_are_values = true,
                .normed_values = true,
                .still_pairs = 192,
                .schedule = then_one_by_one({{{0, 600}}, {{0, 2}}}, 2),
                .first_checked = 600});
}

TEST_P(Conformance, AttentionInEveryFormat) {
  for (const Format& format : all_formats()) {
    const int hidden = width_for(format, 128);
    check(*this, {.hidden = hidden,
                  .heads = hidden / 64,
                  .query = format,
                  .schedule = then_one_by_one({{{0, 20}}, {{0, 2}}}, 1)});
  }
}

TEST_P(Conformance, AttentionWhoseMatricesDifferInFormat) {
  check(*this, {.query = kQ4, .key = kQ8, .value = kBf16, .output = Format::mxfp4()});
  check(*this, {.query = kBf16, .key = Format::affine(4, 32), .value = Format::affine(4, 128)});
  check(*this, {.query = kQ4, .key = kQ4, .value = Format::affine(4, 64, FloatType::f16)});
}

TEST_P(Conformance, AttentionOfRealModels) {
  const Schedule schedule = then_one_by_one({{{0, on_gpu() ? 300 : 18}}, {{0, 2}}}, 2);
  check(*this, {.hidden = 2048,
                .heads = 32,
                .kv_heads = 4,
                .head_size = 128,
                .query = kQ4,
                .normed = true,
                .schedule = schedule});
  check(*this, {.hidden = 2880,
                .heads = 64,
                .kv_heads = 8,
                .window = 128,
                .query = kQ4,
                .biased = true,
                .sinks = true,
                .schedule = schedule});
}

TEST_P(Conformance, AttentionOverMixedStepsAndReusedSlots) {
  check(*this, {.heads = 6, .schedule = mixed()});
  check(*this, {.heads = 8, .kv_heads = 1, .head_size = 128, .normed = true, .schedule = mixed()});
  check(*this, {.heads = 4, .window = 20, .sinks = true, .schedule = mixed()});
}

TEST_P(Conformance, AttentionOfMoreLoneRowsThanTheCardTakesAtOnce) {
  Schedule schedule;
  std::vector<Piece> together;
  for (int sequence = 0; sequence < kSlots; ++sequence) {
    schedule.push_back({{sequence, sequence % 6 == 0 ? 150 : 3 + sequence}});
    together.push_back({sequence, 1});
  }
  schedule.insert(schedule.end(), 2, together);
  for (const int head_size : {64, 128}) {
    check(*this, {.heads = 24, .kv_heads = 24, .head_size = head_size, .schedule = schedule});
  }
}

TEST_P(Conformance, AttentionInAWindowWhoseRingWraps) {
  const Schedule schedule = round_a_ring();
  for (const int window : {1, 7, 64, 128, 150}) {
    ASSERT_GT(layer_cache(window, capacity_for(schedule)).ring_pages, 0);
    check(*this, {.heads = 4, .window = window, .sinks = window == 128, .schedule = schedule});
  }
}

TEST_P(Conformance, AttentionInAWindowThatIsPaged) {
  ASSERT_EQ(layer_cache(48, capacity_for(alone())).ring_pages, 0);
  check(*this, {.heads = 4, .window = 48});
}

TEST_P(Conformance, AttentionInSegments) {
  // Steps that cross one edge and several, and decode across an edge.
  const Schedule paged = then_one_by_one({{{0, 70}}, {{0, 125}}, {{0, 2}}}, 6);
  ASSERT_EQ(layer_cache(50, capacity_for(paged)).ring_pages, 0);
  for (const int head_size : {64, 128, 256}) {
    check(*this, {.heads = 4, .head_size = head_size, .segment = 50, .schedule = paged});
  }
  check(*this, {.heads = 4, .segment = 7, .schedule = mixed()});
}

TEST_P(Conformance, AttentionInSegmentsWhoseRingWraps) {
  const Schedule schedule = round_a_ring();
  for (const auto& [head_size, segment] : {std::pair(64, 1), {64, 150}, {128, 63}, {256, 100}}) {
    ASSERT_GT(layer_cache(segment, capacity_for(schedule)).ring_pages, 0);
    check(*this, {.kv_heads = 1, .head_size = head_size, .segment = segment, .schedule = schedule});
  }
}

TEST_P(Conformance, AttentionWithoutRotationOrWithATemperature) {
  // Decode meets a change of temperature.
  const Schedule schedule = then_one_by_one({{{0, 70}}, {{0, 7}}}, 5);
  for (const int size : {64, 128, 256}) {
    check(*this, {.heads = 4, .head_size = size, .rotary = false, .schedule = schedule});
    check(*this, {.head_size = size, .rotary = false, .temperature = 1, .schedule = schedule});
    check(*this, {.head_size = size, .normed = true, .temperature = 1, .schedule = schedule});
  }
  check(*this, {.normed = true, .rotary = false, .schedule = schedule});
}

TEST_P(Conformance, AttentionWithAGate) {
  for (const int head_size : {64, 128, 256}) {
    check(*this, {.heads = 6, .head_size = head_size, .normed = true, .gate = kBf16});
  }
  check(*this, {.heads = 4, .query = kQ4, .biased = true, .gate = kQ8, .schedule = mixed()});
  // Long enough for decode to split the positions.
  check(*this, {.kv_heads = 1,
                .gate = kBf16,
                .schedule = then_one_by_one({{{0, 1100}}}, 3),
                .first_checked = 1100});
}

TEST_P(Conformance, AttentionAfterALayerNorm) {
  check(*this, {.biased = true, .layer_norm = true});
  check(*this, {.hidden = 160, .query = Format::mxfp4(), .layer_norm = true});
}

TEST_P(Conformance, AttentionAtThousandsOfPositions) {
  check(*this, {.heads = 3,
                .kv_heads = 1,
                .sinks = true,
                .schedule = then_one_by_one({{{0, 2000}}, {{0, 1050}}, {{0, 17}}, {{0, 3}}}, 5),
                .first_checked = 3050});
  check(*this, {.heads = 2,
                .kv_heads = 1,
                .head_size = 128,
                .window = 1100,
                .schedule = then_one_by_one({{{0, 700}}, {{0, 700}}, {{0, 630}}, {{0, 16}}}, 5),
                .first_checked = 2030});
}

// Runs of every length on a long prefix, whose positions are split beside those of short ones.
TEST_P(Conformance, AttentionOfShortRunsOnALongPrefix) {
  const Schedule schedule{{{0, 900}},        {{1, 3}, {0, 4}}, {{0, 1}, {1, 1}, {2, 1}},
                          {{0, 40}, {1, 1}}, {{0, 2, 5}},      {{0, 1}, {1, 20}}};
  for (const auto& [head_size, heads] : {std::pair(64, 8), {128, 5}, {256, 4}}) {
    check(*this, {.heads = heads,
                  .kv_heads = 1,
                  .head_size = head_size,
                  .sinks = true,
                  .gate = kBf16,
                  .schedule = schedule});
  }
  check(*this, {.heads = 1, .kv_heads = 1, .window = 600, .schedule = schedule});
  check(*this, {.heads = 1, .kv_heads = 1, .segment = 930, .schedule = schedule});
}

TEST_P(Conformance, AttentionForgetsWrongDrafts) {
  check(*this, {.schedule = with_drafts()});
  check(*this, {.window = 5, .schedule = with_drafts()});
}

TEST_P(Conformance, AttentionWithAQuantizedCache) {
  constexpr CacheType kType = CacheType::q8;
  const Schedule deep = then_one_by_one({{{0, 600}}, {{0, 3}}}, 2);
  for (const int size : {64, 128, 256, 512}) {
    check(*this, {.heads = 6, .head_size = size, .cache_type = kType});
    check(*this, {.kv_heads = 1,
                  .head_size = size,
                  .cache_type = kType,
                  .schedule = deep,
                  .first_checked = 600});
  }
  check(*this, {.window = 70, .cache_type = kType, .schedule = round_a_ring()});
  check_after_nans(*this, subject_of(*this, {.heads = 4, .cache_type = kType}), alone());
}

// How far q8 moves the logits, if a KV head's queries are nearly one vector. With `sign` -1 every
// other one is its opposite, so that their sum guides nothing.
double error_of_q8(const Conformance& target, const Case& test, float sign) {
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
  Capacity capacity = capacity_for(test.schedule);
  const std::vector<float> exact = logits_of(*target.load(model, capacity), model, test.schedule);
  capacity.cache_type = CacheType::q8;
  return relative_error(logits_of(*target.load(model, capacity), model, test.schedule), exact);
}

TEST_P(Conformance, QuantizedKeysErrLessAlongTheirQueries) {
  const Schedule prefill{{{0, 60}}};
  for (const Schedule& schedule : {prefill, then_one_by_one({{{0, 1}}}, 59)}) {
    for (Case test : {Case{.heads = 12, .rotary = false}, Case{.heads = 60, .rotary = false},
                      Case{.heads = 12, .normed = true}}) {
      test.kv_heads = 6;
      test.head_size = 128;
      test.window = 6;  // A short one gives many keys their turn as the best.
      test.schedule = schedule;
      EXPECT_LT(error_of_q8(*this, test, 1), 0.8 * error_of_q8(*this, test, -1))
          << subject_of(*this, test).label << ", in " << schedule.size() << " steps";
    }
  }
}

// A masked position must be left out, since a probability of zero does not cancel a NaN.
TEST_P(Conformance, AttentionIgnoresNansLeftInItsPages) {
  check_after_nans(*this, subject_of(*this, {.heads = 4}), alone());
  check_after_nans(*this, subject_of(*this, {.heads = 4, .segment = 50}), alone());
}

TEST_P(Conformance, StepsRepeatBitForBit) {
  Case test{.heads = 8, .query = kQ4, .normed = true, .sinks = true, .schedule = mixed()};
  test.schedule.push_back({{0, 600}});
  test.schedule.push_back({{0, 1}});
  ModelDescription model = model_of(test);
  const auto stack = [](int rows, int columns, int seed) {
    return random_linear({16, rows, columns}, kQ4, true, seed);
  };
  feed_forward_branch(model).operation =
      RoutedExperts{random_linear({1, 16, 128}, kQ8, false, 31), RouterRule::softmax_of_all, 4,
                    GatedMlp{stack(192, 128, 32), stack(192, 128, 33), stack(128, 192, 34), {}}};
  append_blocks(model, model);
  std::get<Attention>(mixer_branch(model, 1).operation).window = 32;
  check_repeats(*this, model, test.schedule);
}

TEST_P(Conformance, SnapshotsRestoreRings) {
  ModelDescription model = model_of({.window = 64});
  append_blocks(model, model_of({}));
  append_blocks(model, model_of({.heads = 4, .kv_heads = 1, .segment = 60}));
  check_snapshots(*this, model);
}

}  // namespace
}  // namespace moerun::conformance
