#include "conformance/harness.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <ostream>

#include "base/error.h"

namespace moerun::conformance {

ModelDescription silent_model(int hidden_size, int vocab_size) {
  constexpr int kInner = 64;
  const Linear into{zero_matrix({1, kInner, hidden_size}), {}};
  const Linear out_of{zero_matrix({1, hidden_size, kInner}), {}};
  Attention attention;
  attention.heads = 1;
  attention.kv_heads = 1;
  attention.head_size = kInner;
  attention.scale = 1;
  attention.rope = std::make_shared<Rope>(Rope{std::vector<float>(kInner / 2, 1)});
  attention.query = attention.key = attention.value = into;
  attention.output = out_of;

  ModelDescription model;
  model.hidden_size = hidden_size;
  model.vocab_size = vocab_size;
  model.max_context = 1 << 17;
  model.embedding_scale = 0x1p-10F;
  model.logit_scale = 1.3F;
  model.embedding =
      embedding_table(random_values(std::int64_t{vocab_size} * hidden_size, 1, 1), hidden_size);
  model.blocks = {{0, {{random_norm(hidden_size, 2), attention}}, 0.7F},
                  {0, {{random_norm(hidden_size, 3), GatedMlp{into, into, out_of, {}}}}, 0.7F}};
  model.final_norm = {std::vector<float>(hidden_size, 64), 64 * 64};
  model.head.weight = selector_matrix({1, vocab_size, hidden_size}, kBf16);
  return model;
}

void append_blocks(ModelDescription& model, const ModelDescription& other) {
  const std::vector<Block> blocks = other.blocks;
  model.blocks.insert(model.blocks.end(), blocks.begin(), blocks.end());
}

Norm random_norm(int size, std::uint64_t seed) {
  Norm norm{std::vector<float>(size), 1e-7F};
  for (int index = 0; index < size; ++index) {
    norm.gain[index] = 0.75F + 0.5F * random_unit(seed, index);
  }
  return norm;
}

void add_bias(Norm& norm, std::uint64_t seed) {
  norm.bias = random_values(std::ssize(norm.gain), 0.05F, seed);
}

std::vector<TokenId> random_tokens(int count, int vocab_size, std::uint64_t seed) {
  std::vector<TokenId> tokens(count);
  for (int index = 0; index < count; ++index) {
    tokens[index] = static_cast<TokenId>(random_bits(seed, index) % vocab_size);
  }
  return tokens;
}

std::vector<int> first_numbers(int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

StepResult run_step(Backend& backend, Step step) {
  backend.submit(step);
  return backend.collect();
}

Capacity capacity_for(int tokens) {
  return {tokens, 1, ceil_div(tokens, kPageTokens), tokens};
}

std::vector<float> logits_of(Backend& backend, std::span<const TokenId> tokens) {
  const std::vector<int> pages = first_numbers(capacity_for(static_cast<int>(tokens.size())).pages);
  const StepSequence sequence{0, 0, tokens, pages, StepOutput::logits};
  return run_step(backend, {&sequence, 1}).logits;
}

const std::vector<float>& reference_logits(const std::string& label, const ModelDescription& model,
                                           std::span<const TokenId> tokens, Unseen unseen) {
  // A test runs on every target before the next test starts.
  static std::string cached_test;
  static std::map<std::string, std::vector<float>> cache;
  const std::string name = ::testing::UnitTest::GetInstance()->current_test_info()->name();
  if (const std::string test = name.substr(0, name.find('/')); test != cached_test) {
    cached_test = test;
    cache.clear();
  }
  std::vector<float>& logits = cache[label];
  if (logits.empty()) {
    const Device device = find_device("reference");
    constexpr int kLargestStep = 4096;
    Capacity capacity = capacity_for(static_cast<int>(tokens.size()));
    capacity.step_tokens = std::min(capacity.step_tokens, kLargestStep);
    const auto backend =
        make_backend(device, model, capacity, make_policy(device.kind, device.best_tier, {}));
    const std::vector<int> pages = first_numbers(capacity.pages);
    int position = 0;
    for (const int end : {unseen.first, unseen.end, capacity.context}) {
      while (position < end) {
        const int count = std::min(end - position, kLargestStep);
        const StepSequence sequence{0, position, tokens.subspan(position, count), pages,
                                    unseen.output_at(position)};
        const StepResult result = run_step(*backend, {&sequence, 1});
        logits.insert(logits.end(), result.logits.begin(), result.logits.end());
        position += count;
      }
    }
  }
  return logits;
}

double relative_error(std::span<const float> got, std::span<const float> expected) {
  double signal = 0;
  double noise = 0;
  for (std::size_t index = 0; index < got.size(); ++index) {
    signal += std::pow(expected[index], 2);
    noise += std::pow(got[index] - expected[index], 2);
  }
  return std::sqrt(noise / signal);
}

::testing::AssertionResult rows_agree(std::span<const float> got, std::span<const float> expected,
                                      int width, double limit) {
  if (got.size() != expected.size() || got.empty()) {
    return ::testing::AssertionFailure() << got.size() << " logits, not " << expected.size();
  }
  constexpr double kPeakOverLimit = 4;  // Eight deviations of the expected noise.
  for (std::size_t first = 0; first < got.size(); first += width) {
    double signal = 0;
    std::size_t worst = first;
    const auto miss = [&](std::size_t index) { return std::abs(got[index] - expected[index]); };
    for (std::size_t index = first; index < first + width; ++index) {
      signal += std::pow(expected[index], 2);
      worst = miss(index) > miss(worst) ? index : worst;
    }
    const double error = relative_error(got.subspan(first, width), expected.subspan(first, width));
    const double peak = miss(worst) / std::sqrt(signal / width);
    if (!(error <= limit && peak <= kPeakOverLimit * limit)) {
      return ::testing::AssertionFailure()
             << "row " << first / width << " is off by " << error << " (limit " << limit
             << "); its value " << worst - first << " is " << got[worst] << ", not "
             << expected[worst] << ", off by " << peak << " of a typical one";
    }
  }
  return ::testing::AssertionSuccess();
}

void Conformance::SetUp() {
  try {
    device_ = find_device(GetParam().device);
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  if (!has_tier(device_.best_tier, GetParam().tier)) {
    GTEST_SKIP() << device_.name << " lacks " << tier_name(GetParam().tier);
  }
}

KernelPolicy Conformance::policy(KernelOverrides overrides) const {
  overrides.tier = GetParam().tier;
  return make_policy(device_.kind, device_.best_tier, overrides);
}

std::unique_ptr<Backend> Conformance::load(const ModelDescription& model, const Capacity& capacity,
                                           int threads) const {
  Device device = device_;
  device.threads = threads;
  if (on_gpu()) {
    device.cards.assign(capacity.stage_count(), device_.cards.front());
  }
  return make_backend(device, model, capacity, policy());
}

// Independent errors add as variances, and rounding to a step s has the variance s^2 / 12.
double Conformance::error_limit(const std::vector<Product>& products, double roundings) const {
  // The step of bf16 is 2^-7 of a power of two, which on average is 0.74 of the value.
  const double bf16 = std::pow(0.74 * 0x1p-7, 2) / 12;
  // The largest of 32 activations, about three deviations, becomes 127.
  const double int8 = std::pow(3.0 / 127, 2) / 12;
  const double f32_sum = std::pow(5e-6, 2);
  const auto variance_of = [&](const Format& format) {
    if (on_gpu()) {
      return 3 * bf16;  // Inputs, weights and outputs.
    }
    const bool is_f32 = format.encoding == Encoding::floats || format.encoding == Encoding::fp8 ||
                        format.encoding == Encoding::mxfp8;
    return is_f32 ? f32_sum : int8;
  };
  double variance = variance_of(kBf16) + roundings * bf16;
  for (const Product& product : products) {
    variance += product.gain * product.gain * variance_of(product.format);
  }
  return 2 * std::sqrt(variance);
}

std::ostream& operator<<(std::ostream& out, const Target& target) {
  return out << target.device << '_' << tier_name(target.tier);
}

INSTANTIATE_TEST_SUITE_P(, Conformance,
                         ::testing::Values(Target{"cpu", Tier::portable}, Target{"cpu", Tier::avx2},
                                           Target{"cpu", Tier::avx512}, Target{"cpu", Tier::neon},
                                           Target{"cuda", Tier::portable},
                                           Target{"cuda", Tier::sm80}, Target{"cuda", Tier::sm90},
                                           Target{"hip", Tier::portable}),
                         ::testing::PrintToStringParamName());

}  // namespace moerun::conformance
