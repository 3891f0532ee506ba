// Attention and its caches. The reference runs each sequence alone and whole; a target gets it in
// pieces, among others, on scattered pages.
#include <algorithm>
#include <cmath>
#include <limits>
#include <map>

#include "conformance/harness.h"

namespace moerun::conformance {
namespace {

constexpr int kVocab = 509;
constexpr float kScoreDeviation = 1.5F;  // Sharp enough that single keys matter.

// The next tokens of one of a test's sequences.
struct Piece {
  int sequence = 0;
  int tokens = 0;
};

// Steps. Sequence s has slot s % kSlots and its pages, so a later one finds an earlier one's cache.
using Schedule = std::vector<std::vector<Piece>>;
constexpr int kSlots = 12;

Schedule then_one_by_one(Schedule schedule, int count) {
  schedule.insert(schedule.end(), count, {{0, 1}});
  return schedule;
}

// Prefill, a second chunk, a few tokens, and decode across the edge of a page.
const Schedule kAlone = then_one_by_one({{{0, 70}}, {{0, 51}}, {{0, 3}}}, 8);

const Schedule kMixed{
    {{0, 1}, {1, 65}, {2, 2}},
    {{2, 1}, {0, 1}, {1, 1}},
    {{3, 33}, {1, 1}, {0, 64}, {2, 1}},
    {{1, 2}, {3, 3}},
    {{1 + kSlots, 9}, {0, 1}, {3, 1}, {2, 129}},
    {{0, 1}, {1 + kSlots, 1}, {2, 1}, {3, 1}, {4, 1}, {5, 1}, {6, 1}, {7, 1}, {8, 1}, {9, 1}},
    {{2 + kSlots, 1}, {1 + kSlots, 1}},
    {{2 + kSlots, 1}},
};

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
  Schedule schedule = kAlone;
  int first_checked = 0;  // The position before which no logits are asked for.
};

ModelDescription model_of(const Case& test) {
  ModelDescription model = silent_model(test.hidden, std::max(kVocab, test.hidden + 1));
  const int query_size = test.heads * test.head_size;
  const MatrixShape key_shape{1, test.kv_heads * test.head_size, test.hidden};
  model.rope.amplitude = 1.1F;
  model.rope.frequencies.resize(test.head_size / 2);
  for (int pair = 0; pair < test.head_size / 2; ++pair) {
    model.rope.frequencies[pair] = std::pow(1e4F, -2.0F * pair / test.head_size);
  }
  Attention& attention = std::get<Attention>(model.layers[0].mixer);
  attention.heads = test.heads;
  attention.kv_heads = test.kv_heads;
  attention.head_size = test.head_size;
  attention.window = test.window;
  attention.scale = kScoreDeviation / std::sqrt(static_cast<float>(test.head_size)) /
                    (model.rope.amplitude * model.rope.amplitude);
  attention.query = random_linear({1, query_size, test.hidden}, test.query, test.biased, 21);
  attention.key = random_linear(key_shape, test.key, test.biased, 22);
  attention.value = random_linear(key_shape, test.value, test.biased, 23);
  attention.output = random_linear({1, test.hidden, query_size}, test.output, test.biased, 24);
  if (test.normed) {
    attention.query_norm = random_norm(test.head_size, 25);
    attention.key_norm = random_norm(test.head_size, 26);
    attention.query_norm->epsilon = 0.25F;
    attention.key_norm->epsilon = 0.125F;
  }
  for (int head = 0; test.sinks && head < test.heads; ++head) {
    attention.sinks.push_back(4 * random_unit(27, head));
  }
  return model;
}

struct Sequence {
  std::vector<TokenId> tokens;
  int fed = 0;
  std::vector<float> logits;
};

// A schedule's sequences, and the room that they need.
struct Plan {
  explicit Plan(const Schedule& schedule) {
    std::map<int, int> lengths;
    for (const std::vector<Piece>& pieces : schedule) {
      int step_tokens = 0;
      for (const Piece& piece : pieces) {
        capacity.context = std::max(capacity.context, lengths[piece.sequence] += piece.tokens);
        capacity.slots = std::max(capacity.slots, piece.sequence % kSlots + 1);
        step_tokens += piece.tokens;
      }
      capacity.step_tokens = std::max(capacity.step_tokens, step_tokens);
    }
    for (const auto& [index, length] : lengths) {
      sequences[index].tokens = random_tokens(length, kVocab - 1, index);
    }
    capacity.pages = capacity.slots * ceil_div(capacity.context, kPageTokens);
  }

  Capacity capacity;
  std::map<int, Sequence> sequences;
};

// Fills in the logits of the plan's sequences.
void run(Backend& backend, const Case& test, int vocab_size, Plan& plan) {
  std::vector<int> pages = first_numbers(plan.capacity.pages);
  std::ranges::sort(pages, {}, [](int page) { return random_bits(28, page); });
  const int slot_pages = plan.capacity.pages / plan.capacity.slots;
  for (const std::vector<Piece>& pieces : test.schedule) {
    std::vector<StepSequence> step;
    for (const Piece& piece : pieces) {
      Sequence& sequence = plan.sequences[piece.sequence];
      const int slot = piece.sequence % kSlots;
      const int pages_used = ceil_div(sequence.fed + piece.tokens, kPageTokens);
      step.push_back({slot, sequence.fed,
                      std::span(sequence.tokens).subspan(sequence.fed, piece.tokens),
                      std::span(pages).subspan(slot * slot_pages, pages_used),
                      sequence.fed < test.first_checked ? StepOutput::none : StepOutput::logits});
      sequence.fed += piece.tokens;
    }
    const StepResult result = run_step(backend, step);
    std::span<const float> rest = result.logits;
    for (std::size_t index = 0; index < pieces.size(); ++index) {
      if (step[index].output == StepOutput::logits) {
        const std::size_t count = step[index].tokens.size() * vocab_size;
        ASSERT_GE(rest.size(), count);
        std::vector<float>& logits = plan.sequences[pieces[index].sequence].logits;
        logits.insert(logits.end(), rest.begin(), rest.begin() + count);
        rest = rest.subspan(count);
      }
    }
    ASSERT_TRUE(rest.empty());
  }
}

void check(const Conformance& target, const Case& test, const ModelDescription& model,
           Backend& backend) {
  const std::string label =
      (::testing::Message() << test.heads << " heads of " << test.head_size << " over "
                            << test.kv_heads << ", window " << test.window << ", q "
                            << describe(test.query) << ", k " << describe(test.key)
                            << (test.normed ? ", normed" : "") << (test.sinks ? ", sinks" : ""))
          .GetString();
  Plan plan(test.schedule);
  run(backend, test, model.vocab_size, plan);
  // A score's error is the relative error of its probability. Queries, keys, values and
  // probabilities may each be rounded to 16 bits.
  const double limit = target.error_limit(
      {{test.query, kScoreDeviation}, {test.key, kScoreDeviation}, {test.value}, {test.output}},
      2 * kScoreDeviation * kScoreDeviation + 2);
  for (const auto& [index, sequence] : plan.sequences) {
    const std::string name = label + ", sequence " + std::to_string(index) + " of " +
                             std::to_string(sequence.fed) + " tokens";
    const auto& expected = reference_logits(name, model, sequence.tokens, test.first_checked);
    EXPECT_TRUE(rows_agree(sequence.logits, expected, model.vocab_size, limit)) << name;
  }
}

void check(const Conformance& target, const Case& test) {
  const ModelDescription model = model_of(test);
  check(target, test, model, *target.load(model, Plan(test.schedule).capacity));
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

TEST_P(Conformance, AttentionInEveryFormat) {
  for (const Format& format : all_formats()) {
    check(*this, {.query = format, .schedule = then_one_by_one({{{0, 20}}, {{0, 2}}}, 1)});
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
  check(*this, {.heads = 6, .schedule = kMixed});
  check(*this, {.heads = 8, .kv_heads = 1, .head_size = 128, .normed = true, .schedule = kMixed});
  check(*this, {.heads = 4, .window = 20, .sinks = true, .schedule = kMixed});
}

TEST_P(Conformance, AttentionInAWindowWhoseRingWraps) {
  Schedule schedule;
  for (int round = 0; round < 9; ++round) {
    schedule.push_back({{0, 61}, {1, 1}});
    schedule.push_back({{0, 1}, {1, 1}});
    schedule.push_back({{0, 2}, {1, 59}});
  }
  schedule.push_back({{kSlots, 5}, {1, 1}});
  schedule.push_back({{kSlots, 1}});
  for (const int window : {1, 7, 64, 128, 150}) {
    ASSERT_GT(layer_cache(window, Plan(schedule).capacity).ring_pages, 0);
    check(*this, {.heads = 4, .window = window, .sinks = window == 128, .schedule = schedule});
  }
}

TEST_P(Conformance, AttentionInAWindowThatIsPaged) {
  ASSERT_EQ(layer_cache(48, Plan(kAlone).capacity).ring_pages, 0);
  check(*this, {.heads = 4, .window = 48});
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

// A masked position must be left out, since a probability of zero does not cancel a NaN.
TEST_P(Conformance, AttentionIgnoresNansLeftInItsPages) {
  const Case test{.heads = 4};
  ModelDescription model = model_of(test);
  std::vector<float> embedding = random_values(kVocab * test.hidden, 1, 1);
  embedding.back() = std::numeric_limits<float>::quiet_NaN();
  model.embedding = matrix_of(embedding, test.hidden);
  Capacity capacity = Plan(test.schedule).capacity;
  capacity.context = capacity.step_tokens = capacity.pages * kPageTokens;
  const auto backend = load(model, capacity);
  const std::vector<TokenId> poison(capacity.context, kVocab - 1);
  ASSERT_TRUE(std::isnan(logits_of(*backend, poison).back()));
  check(*this, test, model, *backend);
}

TEST_P(Conformance, StepsRepeatBitForBit) {
  Case test{.heads = 8, .query = kQ4, .normed = true, .sinks = true, .schedule = kMixed};
  test.schedule.push_back({{0, 600}});
  test.schedule.push_back({{0, 1}});
  ModelDescription model = model_of(test);
  const auto stack = [](int rows, int columns, int seed) {
    return random_linear({16, rows, columns}, kQ4, true, seed);
  };
  model.layers[0].feed_forward =
      RoutedExperts{random_linear({1, 16, 128}, kQ8, false, 31), RouterRule::softmax_of_all, 4,
                    GatedMlp{stack(192, 128, 32), stack(192, 128, 33), stack(128, 192, 34), {}}};
  model.layers.push_back(model.layers[0]);
  std::get<Attention>(model.layers[1].mixer).window = 32;

  const auto logits_on = [&](Backend& backend) {
    Plan plan(test.schedule);
    run(backend, test, model.vocab_size, plan);
    std::vector<float> all;
    for (const auto& [index, sequence] : plan.sequences) {
      all.insert(all.end(), sequence.logits.begin(), sequence.logits.end());
    }
    return all;
  };
  const Capacity capacity = Plan(test.schedule).capacity;
  const auto backend = load(model, capacity, 1);
  const std::vector<float> first = logits_on(*backend);
  EXPECT_TRUE(rows_agree(logits_on(*backend), first, model.vocab_size, 0));
  EXPECT_TRUE(rows_agree(logits_on(*load(model, capacity, 3)), first, model.vocab_size, 0));
}

}  // namespace
}  // namespace moerun::conformance
