#include "conformance/attention_case.h"

#include <algorithm>
#include <cmath>

namespace moerun::conformance {
namespace {

constexpr float kScoreDeviation = 1.5F;  // Sharp enough that single keys matter.
constexpr int kTemperaturePeriod = 20;

}  // namespace

ModelDescription model_of(const AttentionCase& test) {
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

Subject subject_of(const Conformance& target, const AttentionCase& test) {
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

void check(const Conformance& target, const AttentionCase& test) {
  check_schedule(target, subject_of(target, test), test.schedule, {0, test.first_checked});
}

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

}  // namespace moerun::conformance
