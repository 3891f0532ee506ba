// Attention with an indexer.
#include <algorithm>
#include <cmath>

#include "conformance/schedule.h"

namespace moerun::conformance {
namespace {

constexpr int kHidden = 128;
constexpr float kScoreDeviation = 1.5F;  // Sharp enough that single keys matter.

struct Case {
  int heads = 6;
  int head_size = 64;
  int index_heads = 4;
  int index_size = 128;
  int group_size = 4;
  int budget = 5;
  // Whether the scores take a few values alone, so that they tie exactly or differ by much.
  bool is_coarse = true;
  CacheType cache_type = CacheType::bf16;
};

RopePtr half_turning(int head_size) {
  Rope rope{std::vector<float>(head_size / 2)};
  for (int pair = 0; pair < head_size / 4; ++pair) {
    rope.frequencies[pair] = std::pow(100.0F, -4.0F * pair / head_size);
  }
  return std::make_shared<Rope>(rope);
}

// The last two elements of a head do not turn. A key has the token's first value and a 1 there, and
// all of a token's queries have its second value. Each is 1 or -1.
void make_coarse(Indexer& indexer) {
  const int size = indexer.head_size;
  std::vector<float> keys(size * kHidden);
  keys[(size - 1) * kHidden] = 1;
  indexer.key = {matrix_of(keys, kHidden), std::vector<float>(size)};
  indexer.key.bias[size - 2] = 1;
  std::vector<float> queries(indexer.heads * size * kHidden);
  for (int head = 0; head < indexer.heads; ++head) {
    queries[((head + 1) * size - 1) * kHidden + 1] = 1;
  }
  indexer.query = {matrix_of(queries, kHidden), {}};
}

Subject subject_of(const Conformance& target, const Case& test) {
  ModelDescription model = silent_model(kHidden, kScheduleVocab);
  const auto linear = [](int rows, int columns, std::uint64_t seed) {
    return random_linear({1, rows, columns}, kBf16, false, seed);
  };
  Indexer indexer{.heads = test.index_heads,
                  .head_size = test.index_size,
                  .group_size = test.group_size,
                  .budget = test.budget,
                  .query = linear(test.index_heads * test.index_size, kHidden, 1),
                  .key = linear(test.index_size, kHidden, 2),
                  .query_norm = random_norm(test.index_size, 3),
                  .key_norm = random_norm(test.index_size, 4),
                  .rope = half_turning(test.index_size)};
  if (test.is_coarse) {
    make_coarse(indexer);
    std::vector<float> signs = random_values(model.vocab_size * kHidden, 1, 5);
    std::ranges::transform(signs, signs.begin(), [](float value) { return value < 0 ? -1 : 1; });
    model.embedding = embedding_table(signs, kHidden);
    mixer_branch(model).norm = {std::vector<float>(kHidden, 1), 0};
  }
  const int width = test.heads * test.head_size;
  auto& attention = std::get<Attention>(mixer_branch(model).operation);
  attention.heads = test.heads;
  attention.kv_heads = 2;
  attention.head_size = test.head_size;
  attention.scale = kScoreDeviation / std::sqrt(static_cast<float>(test.head_size));
  attention.rope = half_turning(test.head_size);
  attention.query = linear(width, kHidden, 6);
  attention.key = linear(2 * test.head_size, kHidden, 7);
  attention.value = linear(2 * test.head_size, kHidden, 8);
  attention.gate = linear(width, kHidden, 9);
  attention.output = linear(kHidden, width, 10);
  attention.indexer = indexer;
  ::testing::Message label;
  label << test.heads << " heads of " << test.head_size << " over " << test.budget << " groups of "
        << test.group_size;
  const std::vector<Product> products{
      {kBf16, kScoreDeviation}, {kBf16, kScoreDeviation}, {kBf16}, {kBf16, 0.5}, {kBf16}};
  const double roundings = test.cache_type == CacheType::q8 ? 13 : 2;  // As in dense attention.
  return {label.GetString(), model,
          target.error_limit(products, roundings * (kScoreDeviation * kScoreDeviation + 1)),
          test.cache_type};
}

TEST_P(Conformance, SparseAttentionOfEveryShape) {
  for (const Case& test : {Case{}, Case{.heads = 24, .head_size = 256, .budget = 17},
                           Case{.heads = 2, .index_heads = 16, .index_size = 256, .budget = 1},
                           Case{.cache_type = CacheType::q8}}) {
    check_schedule(*this, subject_of(*this, test), alone());
    check_schedule(*this, subject_of(*this, test), mixed());
  }
}

TEST_P(Conformance, SparseAttentionWithUnusualGroupsAndHeads) {
  for (const int size : {1, 2, 8, 64}) {
    const Case test{.head_size = on_gpu() ? 64 : 40,
                    .index_heads = 3,
                    .index_size = on_gpu() ? 24 : 12,
                    .group_size = size,
                    .budget = std::max(1, 72 / size)};
    check_schedule(*this, subject_of(*this, test), mixed());
  }
}

// Past the pages that one task scores, with the real budget.
TEST_P(Conformance, SparseAttentionOverALongSequence) {
  constexpr int kUnseen = 4400;
  const Schedule schedule = then_one_by_one({{{0, 2200}}, {{0, 2200}}, {{0, 41}}}, 6);
  check_schedule(*this, subject_of(*this, {.heads = 2, .budget = 512}), schedule, {0, kUnseen});
}

// Scores with RoPE and norms in full. Rounding swaps a group where the third and the fourth are
// within its error, which is under a tenth of their usual distance.
TEST_P(Conformance, SparseAttentionChoosesByItsScores) {
  const Subject subject = subject_of(*this, {.budget = 3, .is_coarse = false});
  const std::size_t width = subject.model.vocab_size;
  const auto backend = load(subject.model, capacity_for(alone()));
  const Sequence got = run_schedule(*backend, subject.model, alone()).at(0);
  const std::span expected(reference_logits("scores", subject.model, got.tokens));
  std::size_t wrong = 0;
  for (std::size_t first = 0; first < expected.size(); first += width) {
    const auto row = std::span(got.logits).subspan(first, width);
    wrong += relative_error(row, expected.subspan(first, width)) <= subject.limit ? 0 : 1;
  }
  EXPECT_LT(wrong, got.tokens.size() / 10);
}

// A GPU then has room for the scores of only some rows at once.
TEST_P(Conformance, SparseAttentionIsTheSameInALongContext) {
  const ModelDescription model = subject_of(*this, {.budget = 9, .is_coarse = false}).model;
  const Schedule schedule{{{0, 200}, {1, 70}}};
  Capacity capacity = capacity_for(schedule);
  const std::vector<float> expected = logits_of(*load(model, capacity), model, schedule);
  capacity.context = 1 << 20;
  EXPECT_EQ(logits_of(*load(model, capacity), model, schedule), expected);
}

TEST_P(Conformance, SparseAttentionIgnoresNansLeftInItsPages) {
  check_after_nans(*this, subject_of(*this, {.budget = 64, .is_coarse = false}), alone());
}

TEST_P(Conformance, SparseAttentionRepeatsAndIsRestored) {
  const ModelDescription model = subject_of(*this, {.budget = 20, .is_coarse = false}).model;
  check_repeats(*this, model, mixed());
  check_snapshots(*this, model);
  check_rewinds(*this, subject_of(*this, {}));
}

}  // namespace
}  // namespace moerun::conformance
