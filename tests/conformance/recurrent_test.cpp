// The mixers that keep a state in a slot: the short convolution, Mamba-2 and the delta rule.
#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>

#include "base/error.h"
#include "conformance/schedule.h"

namespace moerun::conformance {
namespace {

enum class Kind : std::uint8_t { convolution, mamba2, delta_rule };
constexpr std::array kKinds{Kind::convolution, Kind::mamba2, Kind::delta_rule};
constexpr std::array kHeadedKinds{Kind::mamba2, Kind::delta_rule};

struct Case {
  Kind kind = Kind::convolution;
  int hidden = 128;
  int heads = 4;  // A short convolution has heads * head_size channels.
  int head_size = 64;
  int key_heads = 2;  // Or groups.
  int state_size = 128;
  int taps = kind == Kind::convolution ? 3 : 4;
  Format input = kBf16;
  Format output = input;
  Format gates = input;  // Of the delta rule's a and b.
  bool biased_convolution = kind == Kind::mamba2;
  bool biased = false;
  bool cycles_keys = false;
  // The tokens over which a state fades to 1 / e, from the first head to the last.
  float shortest_memory = 2;
  float longest_memory = 200;
  int norm_groups = 1;              // Of Mamba-2.
  Curve gate_curve = Curve::swish;  // Of the delta rule.
  int dilation = 1;

  [[nodiscard]] int width() const { return heads * head_size; }
  [[nodiscard]] int key_width() const { return key_heads * state_size; }
};

Convolution convolution_of(const Case& test, int channels) {
  const float deviation = 1 / std::sqrt(static_cast<float>(test.taps));
  return {test.taps, random_values(channels * test.taps, deviation, 41),
          random_values(test.biased_convolution ? channels : 0, 0.3F, 42), test.dilation};
}

// Mamba-2's step also scales what a token adds, so it shrinks as the memory grows and leaves no
// head to drown the others. The delta rule's steps lie on both sides of softplus's bend.
Decay decay_of(const Case& test) {
  Decay decay;
  for (int head = 0; head < test.heads; ++head) {
    const float share = static_cast<float>(head) / static_cast<float>(std::max(test.heads - 1, 1));
    const float memory =
        test.longest_memory * std::pow(test.shortest_memory / test.longest_memory, 1 - share);
    const float variation = 0.5F + random_unit(43, head);
    const float step =
        variation * (test.kind == Kind::mamba2 ? std::min(0.2F, 0.5F / memory) : 3 - 2.75F * share);
    decay.bias.push_back(std::log(std::expm1(step)));
    decay.rate.push_back(1 / (memory * step));
  }
  return decay;
}

// The epsilons are near the mean squares that they join, so a wrong magnitude stays wrong.
Operation mixer_of(const Case& test) {
  const auto input = [&](int rows, Format format, std::uint64_t seed) {
    return random_linear({1, rows, test.hidden}, format, test.biased, seed);
  };
  const int width = test.width();
  const int channels = width + 2 * test.key_width();
  const Linear output = random_linear({1, test.hidden, width}, test.output, test.biased, 44);
  if (test.kind == Kind::convolution) {
    return ShortConvolution{input(3 * width, test.input, 45), convolution_of(test, width), output};
  }
  if (test.kind == Kind::mamba2) {
    return Mamba2{.heads = test.heads,
                  .head_size = test.head_size,
                  .state_size = test.state_size,
                  .groups = test.key_heads,
                  .input = input(width + channels + test.heads, test.input, 45),
                  .convolution = convolution_of(test, channels),
                  .decay = decay_of(test),
                  .skip = random_norm(test.heads, 46).gain,
                  .norm = {random_norm(width, 47).gain, 0.2F, {}, test.norm_groups},
                  .output = output};
  }
  const float epsilon = 0.5F / static_cast<float>(test.state_size * test.state_size);
  return DeltaRule{.heads = test.heads,
                   .key_heads = test.key_heads,
                   .key_size = test.state_size,
                   .value_size = test.head_size,
                   .qkv = input(channels, test.input, 45),
                   .z = input(width, test.input, 48),
                   .a = input(test.heads, test.gates, 49),
                   .b = input(test.heads, test.gates, 50),
                   .convolution = convolution_of(test, channels),
                   .decay = decay_of(test),
                   .norm = {random_norm(test.head_size, 47).gain, epsilon},
                   .output = output,
                   .cycles_keys = test.cycles_keys,
                   .gate_curve = test.gate_curve};
}

// A gated value is a product of normal numbers, whose fourth moment is about 27 times the square of
// its second. So a few of them may be small together, while their errors, which come from whole
// sums, are not. This is how far three deviations of their length exceed a limit's margin of two.
double allowance_for(int gated_values) {
  constexpr double kKurtosis = 27;
  const double log_deviation = std::sqrt(std::log1p((kKurtosis - 1) / gated_values)) / 2;
  return std::max(1.0, std::exp(3 * log_deviation) / 2);
}

double limit_of(const Conformance& target, const Case& test) {
  if (test.kind == Kind::convolution) {
    return target.error_limit({{test.input}, {test.input}, {test.input}, {test.output}});
  }
  // Queries, keys, values and the gate each pass through SiLU, which grows faster than its input.
  std::vector<Product> products(4, {test.input, 1.3});
  products.push_back({test.gates});
  products.push_back({test.output});
  // The GPU's scan rounds queries, keys, values, the state as an operand, and two matrices.
  return target.error_limit(products, target.on_gpu() ? 6 : 0);
}

Subject subject_of(const Conformance& target, const Case& test) {
  constexpr std::array kNames{"short convolution", "Mamba-2", "delta rule"};
  ::testing::Message label;
  label << kNames.at(static_cast<std::size_t>(test.kind)) << ", " << test.heads << " heads of "
        << test.head_size << " over " << test.key_heads << " of " << test.state_size << ", "
        << test.taps << (test.biased_convolution ? " biased taps, " : " taps, ")
        << describe(test.input) << ", output " << describe(test.output) << ", gates "
        << describe(test.gates) << (test.biased ? ", biased" : "") << ", memory "
        << test.shortest_memory << " to " << test.longest_memory << ", " << test.norm_groups
        << " norms";
  ModelDescription model = silent_model(test.hidden, std::max(kScheduleVocab, test.hidden + 1));
  // A head's result nearly vanishes when a query misses its few keys, but its error does not. The
  // embedding, at a third of a typical result, keeps such a row from being judged against nothing.
  model.embedding_scale = 0.125F;
  mixer_branch(model).operation = mixer_of(test);
  return {label.GetString(), model, limit_of(target, test) * allowance_for(test.width())};
}

void check(const Conformance& target, const Case& test, const Schedule& schedule) {
  check_schedule(target, subject_of(target, test), schedule);
}

// Prefill past the edge of a scan's leg, two tokens, and decode.
Schedule brief() {
  return then_one_by_one({{{0, 37}}, {{0, 2}}}, 5);
}

TEST_P(Conformance, RecurrentMixersForgetWrongDrafts) {
  for (const Kind kind : kKinds) {
    check(*this, {.kind = kind}, with_drafts());
  }
  check(*this, {.kind = Kind::delta_rule, .heads = 2, .head_size = 128, .key_heads = 1},
        with_drafts());
}

TEST_P(Conformance, Mamba2WithANormForEachGroup) {
  check(*this, {.kind = Kind::mamba2, .heads = 6, .key_heads = 3, .norm_groups = 3}, mixed());
  check(*this, {.kind = Kind::mamba2, .heads = 64, .key_heads = 8, .input = kQ4, .norm_groups = 8},
        brief());
}

TEST_P(Conformance, DeltaRuleWithASigmoidGate) {
  check(*this,
        {.kind = Kind::delta_rule, .heads = 6, .head_size = 96, .gate_curve = Curve::sigmoid},
        mixed());
}

TEST_P(Conformance, ADilatedConvolution) {
  if (on_gpu()) {
    GTEST_SKIP() << "the GPU dilates only the convolution of n-grams";
  }
  check(*this, {.heads = 3, .dilation = 3}, mixed());
}

TEST_P(Conformance, AShortConvolutionCanBeRewound) {
  if (on_gpu()) {
    GTEST_SKIP() << "the GPU keeps no more of a convolution's inputs than it reads";
  }
  check_rewinds(*this, subject_of(*this, {}));
}

TEST_P(Conformance, RecurrentMixersOfEveryShape) {
  for (const Kind kind : kHeadedKinds) {
    for (const int head_size : {32, 64, 96, 128}) {
      check(*this, {.kind = kind, .heads = 2, .head_size = head_size, .key_heads = 1}, brief());
      check(*this, {.kind = kind, .heads = 6, .head_size = head_size}, brief());
    }
    check(*this, {.kind = kind, .heads = 3, .key_heads = 3}, brief());
  }
  for (const Kind kind : kKinds) {
    for (const int taps : {1, 2, 3, 4}) {
      check(*this, {.kind = kind, .heads = 3, .key_heads = 1, .taps = taps}, brief());
    }
  }
}

// As in GGUF's Qwen3.5. Three heads share each of two keys, so swapping those counts would show.
TEST_P(Conformance, DeltaRuleHeadsThatCycleThroughTheKeys) {
  for (const int head_size : {64, 128}) {
    check(*this,
          {.kind = Kind::delta_rule, .heads = 6, .head_size = head_size, .cycles_keys = true},
          brief());
  }
}

void expect_refusal(const Conformance& target, const Case& test, std::string_view cause) {
  const Subject subject = subject_of(target, test);
  try {
    const auto backend = target.load(subject.model, capacity_for(brief()));
    ADD_FAILURE() << "loaded " << subject.label;
  } catch (const Error& error) {
    const std::string_view message = error.what();
    EXPECT_NE(message.find(cause), std::string_view::npos) << message;
    EXPECT_NE(message.find("--device cpu"), std::string_view::npos) << message;
  }
}

TEST_P(Conformance, RecurrentMixersOfUnusualShapesRunOnTheCpuAlone) {
  const auto check_unusual = [&](const Case& test, std::string_view cause) {
    if (on_gpu()) {
      expect_refusal(*this, test, cause);
    } else {
      check(*this, test, brief());
    }
  };
  for (const Kind kind : kHeadedKinds) {
    check_unusual({.kind = kind, .state_size = 64}, "state of 64");
    check_unusual({.kind = kind, .head_size = 48}, "heads of 48");
    check_unusual({.kind = kind, .head_size = 160}, "heads of 160");
    check_unusual({.kind = kind, .hidden = 101, .head_size = 7, .state_size = 13}, "heads of 7");
  }
  for (const Kind kind : kKinds) {
    check_unusual({.kind = kind, .taps = 5}, "4 taps");
    check_unusual({.kind = kind, .heads = 3, .head_size = 32, .key_heads = 1}, "has 96");
  }
  check_unusual({.hidden = 101, .heads = 1, .head_size = 77}, "on 77");
}

TEST_P(Conformance, RecurrentMixersWithAndWithoutBiases) {
  for (const Kind kind : kKinds) {
    for (const bool on_taps : {false, true}) {
      for (const bool biased : {false, true}) {
        check(*this, {.kind = kind, .biased_convolution = on_taps, .biased = biased}, brief());
      }
    }
  }
}

TEST_P(Conformance, RecurrentMixersWithQuantizedMatrices) {
  for (const Kind kind : kKinds) {
    check(*this, {.kind = kind, .input = kQ4}, alone());
    check(*this, {.kind = kind, .input = Format::mxfp4(), .output = kQ8}, brief());
  }
  check(*this, {.kind = Kind::delta_rule, .input = kQ4, .gates = kBf16}, brief());
}

TEST_P(Conformance, RecurrentMixersOfRealModels) {
  const Schedule schedule = then_one_by_one({{{0, on_gpu() ? 300 : 9}}, {{0, 2}}}, 2);
  const Case lfm2{.hidden = 2048, .heads = 32, .input = kQ4};
  const Case granite{
      .kind = Kind::mamba2, .hidden = 1536, .heads = 48, .key_heads = 1, .input = kQ4};
  const Case qwen{.kind = Kind::delta_rule,
                  .hidden = 2048,
                  .heads = 32,
                  .head_size = 128,
                  .key_heads = 16,
                  .input = kQ4};
  for (const Case& test : {lfm2, granite, qwen}) {
    check(*this, test, schedule);
  }
}

TEST_P(Conformance, RecurrentPrefillOfEveryLengthThenDecode) {
  Schedule schedule;
  for (const int length : {1, 2, 3, 4, 31, 32, 33, 63, 64, 65, 300}) {
    const int sequence = length * (kSlots + 1);
    for (const int tokens : {length, 1, 1, length}) {
      schedule.push_back({{sequence, tokens}});
    }
  }
  for (const Kind kind : kKinds) {
    check(*this, {.kind = kind}, schedule);
  }
}

TEST_P(Conformance, RecurrentStepsOfTwoTokens) {
  for (const Kind kind : kKinds) {
    check(*this, {.kind = kind}, Schedule(20, {{0, 2}}));
  }
}

TEST_P(Conformance, RecurrentMixersOverMixedStepsAndReusedSlots) {
  for (const Kind kind : kKinds) {
    check(*this, {.kind = kind}, mixed());
    check(*this, {.kind = kind, .input = kQ8, .biased = true}, mixed());
  }
}

TEST_P(Conformance, RecurrentSequencesDecodeTogether) {
  Schedule schedule(1);
  std::vector<Piece> decode;
  for (int sequence = 0; sequence < kSlots; ++sequence) {
    schedule[0].push_back({sequence, 1 + 3 * sequence});
    decode.push_back({sequence * 5 % kSlots, 1});
  }
  for (const int sequences : {12, 12, 12, 12, 8, 3, 9, 12}) {
    schedule.emplace_back(decode.end() - sequences, decode.end());
  }
  for (const Kind kind : kKinds) {
    check(*this, {.kind = kind}, schedule);
  }
  // More states than a GPU's SMs hold at once.
  if (on_gpu()) {
    for (const Kind kind : kHeadedKinds) {
      check(*this, {.kind = kind, .heads = 32, .head_size = 128}, schedule);
    }
  }
}

// Over a leg such a head decays by far more than a float can hold, or its inverse.
TEST_P(Conformance, RecurrentHeadsThatForgetAtOnce) {
  for (const Kind kind : kHeadedKinds) {
    check(*this, {.kind = kind, .shortest_memory = 0.01F, .longest_memory = 10}, alone());
  }
}

// Multiplying a state by zero does not clear it.
TEST_P(Conformance, RecurrentSlotsForgetNans) {
  for (const Kind kind : kKinds) {
    check_after_nans(*this, subject_of(*this, {.kind = kind}), mixed());
  }
}

// Layers of each kind, among them two of one kind whose states differ in size.
Subject hybrid(const Conformance& target) {
  Subject subject = subject_of(target, {.kind = Kind::mamba2, .heads = 2, .key_heads = 1});
  for (const Kind kind : kKinds) {
    const Subject next = subject_of(target, {.kind = kind, .input = kQ8});
    append_blocks(subject.model, next.model);
    subject.limit += next.limit;  // A layer passes on the errors of those before it.
  }
  return subject;
}

TEST_P(Conformance, RecurrentLayersKeepTheirOwnStates) {
  check_schedule(*this, hybrid(*this), mixed());
}

TEST_P(Conformance, RecurrentStepsRepeatBitForBit) {
  check_repeats(*this, hybrid(*this).model, then_one_by_one(mixed(), 3));
}

TEST_P(Conformance, SnapshotsRestoreRecurrentStates) {
  for (const Kind kind : kKinds) {
    const Subject subject = subject_of(*this, {.kind = kind});
    SCOPED_TRACE(subject.label);
    check_snapshots(*this, subject.model);
  }
  check_snapshots(*this, hybrid(*this).model);
}

constexpr int kLongRun = 100'000;
constexpr int kSeenAtEachEnd = 200;
constexpr Unseen kLongMiddle{kSeenAtEachEnd, kLongRun - kSeenAtEachEnd};

// Both ends have prefill and decode. The middle is prefill, with a stretch of decode.
Schedule mostly_prefill() {
  constexpr int kStep = 400;
  const Schedule end = then_one_by_one({{{0, kSeenAtEachEnd / 2}}}, kSeenAtEachEnd / 2);
  Schedule schedule = end;
  schedule.insert(schedule.end(), (kLongMiddle.end - kLongMiddle.first) / kStep - 5, {{0, kStep}});
  schedule = then_one_by_one(std::move(schedule), 5 * kStep);
  schedule.insert(schedule.end(), end.begin(), end.end());
  return schedule;
}

void check_long_run(const Conformance& target, Kind kind, const Schedule& schedule) {
  const Case test{.kind = kind,
                  .hidden = 64,
                  .heads = 2,
                  .head_size = 32,
                  .key_heads = 1,
                  .longest_memory = 10'000};
  const Subject subject = subject_of(target, test);
  const auto backend = target.load(subject.model, capacity_for(schedule));
  const Sequence sequence = run_schedule(*backend, subject.model, schedule, kLongMiddle).at(0);
  ASSERT_EQ(std::ssize(sequence.tokens), kLongRun);
  const std::span<const float> got = sequence.logits;
  const std::span<const float> expected =
      reference_logits(subject.label, subject.model, sequence.tokens, kLongMiddle);
  // Each token that a head remembers has multiplied its state by a decay rounded to f32.
  const double drift = kind == Kind::convolution ? 0 : test.longest_memory * 0x1p-24;
  ASSERT_TRUE(rows_agree(got, expected, subject.model.vocab_size, subject.limit + drift));
  const std::size_t half = got.size() / 2;
  EXPECT_LE(relative_error(got.last(half), expected.last(half)),
            2 * relative_error(got.first(half), expected.first(half)) + drift);
}

TEST_P(Conformance, RecurrentMixersStayCloseOverAHundredThousandTokens) {
  for (const Kind kind : kKinds) {
    SCOPED_TRACE(static_cast<int>(kind));
    check_long_run(*this, kind, mostly_prefill());
    // This takes seconds, and the GPU's tiers share their decode kernels.
    if (GetParam().tier == Tier::sm80 && kind != Kind::convolution) {
      SCOPED_TRACE("token by token");
      check_long_run(*this, kind, then_one_by_one({}, kLongRun));
    }
  }
}

}  // namespace
}  // namespace moerun::conformance
