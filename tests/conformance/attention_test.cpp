// Attention and its caches.
#include "conformance/attention_case.h"

namespace moerun::conformance {
namespace {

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
  check(*this, {.heads = 4, .head_size = 44, .gate = kBf16, .cache_type = CacheType::q8});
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

// A masked position must be left out, since a probability of zero does not cancel a NaN.
TEST_P(Conformance, AttentionIgnoresNansLeftInItsPages) {
  check_after_nans(*this, subject_of(*this, {.heads = 4}), alone());
  check_after_nans(*this, subject_of(*this, {.heads = 4, .segment = 50}), alone());
}

TEST_P(Conformance, StepsRepeatBitForBit) {
  AttentionCase test{.heads = 8, .query = kQ4, .normed = true, .sinks = true, .schedule = mixed()};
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
