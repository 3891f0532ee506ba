// How synthetic models and the reference backend behave, on narrow copies of the real configs.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "backend/cpu/routing.h"
#include "backend/reference/arithmetic.h"
#include "backend/reference/reference.h"
#include "base/files.h"
#include "checkpoint/config.h"
#include "checkpoint/fixtures.h"
#include "model/facts.h"
#include "model/load.h"

namespace moerun::fixtures {
namespace {

using Values = std::vector<float>;

constexpr int kVocab = 512;
constexpr Format kF32 = Format::floats(FloatType::f32);

// The config's depth, head size, experts and multipliers, on a stream of 256 values.
ModelDescription narrow_model(const std::string& name, int layers) {
  Json config = read_json_file("configs/" + name + ".json");
  Json& text = config.contains("text_config") ? config["text_config"] : config;
  if (text.value("shared_intermediate_size", 0) > 0) {
    text["shared_intermediate_size"] = 128;
  }
  text.update(parse_json(R"({"hidden_size": 256, "num_attention_heads": 4,
      "num_key_value_heads": 2, "intermediate_size": 64, "moe_intermediate_size": 64,
      "shared_expert_intermediate_size": 64, "mamba_n_heads": 8,
      "linear_num_key_heads": 2, "linear_num_value_heads": 4, "mamba_num_heads": 8, "n_groups": 2,
      "moe_shared_expert_intermediate_size": 128, "num_global_key_value_heads": 1,
      "ple_embed_dim": 512, "hc_lowrank": 64})",
                         "sizes"));
  const Config fields(text, name);
  if (fields.has("moe_latent_size")) {
    text["moe_latent_size"] = 128;
  }
  if (std::max({fields.size("num_experts", 0), fields.size("num_local_experts", 0),
                fields.size("n_routed_experts", 0)}) > 128) {
    // Short router rows differ in length, which alone skews a choice among so many.
    text["hidden_size"] = 512;
  }
  text["vocab_size"] = kVocab;
  if (text["model_type"] == "phimoe") {
    text["head_dim"] = 128;  // Its lists of factors need that.
  }
  const Folder folder;
  folder.write("config.json", config.dump());
  return load_synthetic(folder.path() / "config.json", layers);
}

std::vector<int> numbers(int count, int first = 0) {
  std::vector<int> result(count);
  std::iota(result.begin(), result.end(), first);
  return result;
}

std::unique_ptr<Backend> reference_for(const ModelDescription& model, const Capacity& capacity) {
  Device device;
  device.threads = 1;
  return reference::make_backend(device, model, capacity, {});
}

Values run(Backend& backend, const std::vector<StepSequence>& step) {
  backend.submit(step);
  return backend.collect().logits;
}

Values logits_of(const ModelDescription& model, int tokens = 32) {
  const std::vector<int> pages = numbers(ceil_div(tokens, kPageTokens));
  const auto backend = reference_for(model, {tokens, 1, static_cast<int>(pages.size()), tokens});
  return run(*backend, {{0, 0, numbers(tokens), pages, StepOutput::logits}});
}

double median_error(const Values& got, const Values& expected) {
  std::vector<double> errors;
  for (std::size_t first = 0; first < got.size(); first += kVocab) {
    const auto row = std::span(expected).subspan(first, kVocab);
    Values miss(row.begin(), row.end());
    reference::add_scaled(miss, -1, std::span(got).subspan(first, kVocab));
    errors.push_back(std::sqrt(reference::dot(miss, miss) / reference::dot(row, row)));
  }
  std::ranges::sort(errors);
  return errors[errors.size() / 2];
}

// Another matrix with a function applied to each value.
class Mapped final : public Matrix {
 public:
  Mapped(const MatrixPtr& source, float (*change)(float))
      : Matrix(source->name(), {source->experts(), source->rows(), source->columns()}, kF32),
        source_(source),
        change_(change) {}

  void read_rows(int expert, int first_row, int count, const RowBuffers& out) const override {
    Values values(static_cast<std::size_t>(count) * columns());
    source_->read_values(expert, first_row, values);
    std::ranges::transform(values, values.begin(), change_);
    std::memcpy(out.codes, values.data(), values.size() * sizeof(float));
  }

 private:
  MatrixPtr source_;
  float (*change_)(float);
};

// Of all blocks. With `outputs_only`, the last product of each and of any shared expert.
std::vector<Linear*> linears_of(ModelDescription& model, bool outputs_only = false) {
  std::vector<Linear*> linears;
  for (const Operation* operation : model.operations()) {
    for (const NamedWeights& named : facts_of(*operation).weights) {
      if (!outputs_only || named.role == "output" || named.role.ends_with("down")) {
        linears.push_back(const_cast<Linear*>(named.linear));
      }
    }
  }
  return linears;
}

std::vector<Linear*> block_outputs(ModelDescription& model) {
  return linears_of(model, true);
}

constexpr std::array kRoutedConfigs = {
    "gpt-oss-20b",           "granite-3.1-1b-a400m", "granite-4.0-h-tiny", "lfm2-8b-a1b",
    "llama-4-scout-17b-16e", "mixtral-8x7b",         "phi-3.5-moe",        "qwen3-30b-a3b",
    "qwen3.5-35b-a3b",       "gemma-4-26b-a4b"};

class Synthetic : public ::testing::TestWithParam<const char*> {};

TEST_P(Synthetic, LeavingOutAnyBlockShows) {
  ModelDescription model = narrow_model(GetParam(), 4);
  const Values expected = logits_of(model);
  for (std::size_t block = 0; block < block_outputs(model).size(); ++block) {
    ModelDescription changed = model;
    Linear& last = *block_outputs(changed)[block];
    last = {std::make_shared<Mapped>(last.weight, [](float) { return 0.0F; }), {}};
    const double error = median_error(logits_of(changed), expected);
    EXPECT_GT(error, 0.06) << "block " << block;
  }
}

// Weights get twice the error of bf16, which stands for four roundings in each product.
TEST_P(Synthetic, RoundingIsNotAmplified) {
  ModelDescription model = narrow_model(GetParam(), 4);
  const Values expected = logits_of(model, 64);
  const auto perturb = [](float value) {
    const std::uint64_t seed = bits_of(value);
    return value * (1 + (random_unit(seed, 0) - 0.5F) * 0.0115F);
  };
  model.head.weight = std::make_shared<Mapped>(model.head.weight, perturb);
  for (Linear* linear : linears_of(model)) {
    EXPECT_TRUE(linear->weight->recipe()) << linear->weight->name();
    linear->weight = std::make_shared<Mapped>(linear->weight, perturb);
  }
  const double error = median_error(logits_of(model, 64), expected);
  EXPECT_LT(error, 0.015);
}

TEST_P(Synthetic, PredictionsVaryAndAreNotTheInput) {
  const Values logits = logits_of(narrow_model(GetParam(), 2));
  EXPECT_NEAR(std::sqrt(reference::dot(logits, logits) / logits.size()), 4, 0.5);
  std::set<std::int64_t> others;
  for (int token = 0; token < 32; ++token) {
    const auto row = std::span(logits).subspan(token * kVocab, kVocab);
    if (const auto best = std::ranges::max_element(row) - row.begin(); best != token) {
      others.insert(best);
    }
  }
  EXPECT_GE(others.size(), 26);
}

INSTANTIATE_TEST_SUITE_P(Routed, Synthetic, ::testing::ValuesIn(kRoutedConfigs));
INSTANTIATE_TEST_SUITE_P(UnevenlyRouted, Synthetic,
                         ::testing::Values("nemotron-3-nano-30b-a3b", "nemotron-3-super-120b-a12b",
                                           "qwen3.8-flash-next", "glm-4.5-air", "minimax-m2.7"));
INSTANTIATE_TEST_SUITE_P(Dense, Synthetic,
                         ::testing::Values("smollm2-135m-instruct", "qwen3.5-27b", "gemma-4-31b"));

class SyntheticRouting : public Synthetic {};

// The last layer's router, read through the head, on the stream of all the layers before it.
TEST_P(SyntheticRouting, IsEvenAtFullDepth) {
  constexpr int kTokens = 256;
  ModelDescription model = narrow_model(GetParam(), 0);
  const Branch last = model.blocks.back().branches.back();
  const auto& routed = std::get<RoutedExperts>(last.operation);
  model.blocks.resize(model.blocks.size() - 2);
  model.final_norm = routed.router_norm.value_or(last.norm);
  model.final_mix = last.mix;
  model.logit_cap = 0;
  model.head = routed.router;
  model.logit_scale = 1;
  model.vocab_size = routed.count();
  Values scores = logits_of(model, kTokens);
  Values loads(routed.count());
  for (int token = 0; token < kTokens; ++token) {
    std::vector<int> chosen(routed.top_k);
    Values weights(routed.top_k);
    cpu::route_token(routed, reference::part(scores, token, loads.size()), chosen, weights);
    std::ranges::for_each(chosen, [&](int expert) { ++loads[expert]; });
  }
  // The variance of the loads, less what chance gives to perfectly even routing.
  const double share = static_cast<double>(routed.top_k) / routed.count();
  const double mean = kTokens * share;
  const double variance = reference::dot(loads, loads) / routed.count() - mean * mean;
  const double unevenness = std::sqrt(std::max(0.0, variance - mean * (1 - share))) / mean;
  EXPECT_LT(unevenness, 0.35);
}

INSTANTIATE_TEST_SUITE_P(Routed, SyntheticRouting, ::testing::ValuesIn(kRoutedConfigs));

TEST(SyntheticGptOss, EveryBiasAndTheSinksShow) {
  const ModelDescription model = narrow_model("gpt-oss-20b", 4);
  const Values expected = logits_of(model);
  for (std::size_t part = 0; part <= 8; ++part) {
    ModelDescription changed = model;
    const std::vector<Linear*> linears = linears_of(changed);
    for (int layer = 0; layer < changed.layers(); ++layer) {
      auto& attention = std::get<Attention>(changed.blocks[2 * layer].branches[0].operation);
      (part < 8 ? linears[8 * layer + part]->bias : attention.sinks).clear();
    }
    EXPECT_GT(median_error(logits_of(changed), expected), 0.03) << "part " << part;
  }
}

TEST(Reference, ARowDoesNotDependOnItsStepOrItsPages) {
  constexpr int kTokens = 400;  // Laps the ring of a windowed layer.
  constexpr int kWidth = 25;
  const ModelDescription model = narrow_model("gpt-oss-20b", 2);
  const Capacity capacity{kTokens, 2, 14, 2 * kWidth};
  ASSERT_LT(layer_cache(128, capacity).ring_pages * kPageTokens, kTokens);
  const auto backend = reference_for(model, capacity);
  const std::vector<int> tokens = numbers(kTokens);
  const std::vector<int> pages{13, 2, 7, 0, 9, 4, 5};
  const std::vector<int> other_pages{1, 3, 6, 8, 10, 11, 12};
  Values got;
  for (int position = 0; position < kTokens; position += kWidth) {
    const auto next = std::span(tokens).subspan(position, kWidth);
    const Values rows = run(*backend, {{0, position, numbers(kWidth, 77), other_pages},
                                       {1, position, next, pages, StepOutput::logits}});
    got.insert(got.end(), rows.begin(), rows.end());
  }
  EXPECT_TRUE(got == logits_of(model, kTokens));
}

// Four layers of each have a recurrent mixer or a ring.
class SlotState : public Synthetic {};

TEST_P(SlotState, IsRestoredFromACopyAndClearedAtPositionZero) {
  constexpr int kStep = 8;
  const ModelDescription model = narrow_model(GetParam(), 4);
  const auto backend = reference_for(model, {256, 2, 64, kStep});
  const std::vector<int> pages{3};
  const auto feed = [&](int slot, int position, int first_token) {
    return run(*backend,
               {{slot, position, numbers(kStep, first_token), pages, StepOutput::logits}});
  };
  const Values start = feed(0, 0, 0);
  backend->copy_slot(0, 1);
  const Values expected = feed(0, kStep, 100);
  EXPECT_FALSE(feed(0, 0, 200) == start);
  EXPECT_TRUE(feed(0, 0, 0) == start);
  // Other pages, so that only what the slot owns is overwritten.
  run(*backend, {{0, 0, numbers(kStep, 300), std::vector{5}}});
  EXPECT_FALSE(feed(0, kStep, 100) == expected);
  backend->copy_slot(1, 0);
  EXPECT_TRUE(feed(0, kStep, 100) == expected);
}

INSTANTIATE_TEST_SUITE_P(Configs, SlotState,
                         ::testing::Values("gpt-oss-20b", "granite-4.0-h-tiny", "lfm2-8b-a1b",
                                           "qwen3.5-35b-a3b", "nemotron-3-nano-30b-a3b",
                                           "qwen3.8-flash-next"));

void expect_routing(const RoutedExperts& block, const Values& logits,
                    const std::vector<int>& expected_experts, const Values& expected_weights) {
  std::vector<int> experts(expected_experts.size());
  Values weights(experts.size());
  cpu::route_token(block, logits, experts, weights);
  EXPECT_EQ(experts, expected_experts);
  for (std::size_t rank = 0; rank < weights.size(); ++rank) {
    EXPECT_NEAR(weights[rank], expected_weights[rank], 1e-6) << rank;
  }
}

TEST(Routing, RulesWeighTheirChoicesAndTiesGoToTheLowerExpert) {
  const Values logits{0, std::log(3.0F), 0, 0};  // The sigmoids are 1/2 and 3/4.
  RoutedExperts block;
  block.weight_scale = 2;
  expect_routing(block, logits, {1, 0}, {1.5F, 0.5F});
  block.rule = RouterRule::softmax_of_all;
  expect_routing(block, logits, {1, 0}, {1, 1 / 3.0F});
  block.rule = RouterRule::sigmoid_on_input;
  expect_routing(block, logits, {1, 0}, {0.75F, 0.5F});
  block.rule = RouterRule::sigmoid_of_chosen;
  block.selection_bias = {0, 0, 0, 0.3F};
  expect_routing(block, logits, {3, 1}, {1 / 1.250001F, 1.5F / 1.250001F});
}

TEST(Routing, SparsemixerSharesOnlyWithCloseRivals) {
  RoutedExperts block;
  block.rule = RouterRule::sparsemixer;
  block.jitter = 0.01F;
  expect_routing(block, {3, 1, 0, -1}, {0, 1}, {1, 1});
  expect_routing(block, {3, 2.99F, 0, -1}, {0, 1}, {0.5025F, 1});
  expect_routing(block, {-2.01F, -2, -9, -1}, {3, 1}, {1, 0.5025F});
}

TEST(Routing, ChoosesDistinctExpertsFromLogitsThatAreNotFinite) {
  std::vector<int> experts(3);
  Values weights(3);
  cpu::route_token({}, Values(4, std::nanf("")), experts, weights);
  EXPECT_EQ(experts, numbers(3));
}

}  // namespace
}  // namespace moerun::fixtures
