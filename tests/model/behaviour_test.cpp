// How synthetic models and the reference backend behave, on narrow copies of the real configs.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>
#include <numeric>
#include <set>

#include "backend/reference/blocks.h"
#include "backend/reference/reference.h"
#include "base/files.h"
#include "checkpoint/fixtures.h"
#include "model/load.h"

namespace moerun::fixtures {
namespace {

using Values = std::vector<float>;

constexpr int kVocab = 512;
constexpr Format kF32 = Format::floats(FloatType::f32);

// The config's depth, head size, experts and multipliers, on a stream of 256 values.
ModelDescription narrow_model(const std::string& name, int layers) {
  Json config = read_json_file("configs/" + name + ".json");
  config.update(parse_json(R"({"hidden_size": 256, "num_attention_heads": 4,
      "num_key_value_heads": 2, "intermediate_size": 64, "moe_intermediate_size": 64})",
                           "sizes"));
  config["vocab_size"] = kVocab;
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

GatedMlp& mlp_of(Layer& layer) {
  auto* const routed = std::get_if<RoutedExperts>(&layer.feed_forward);
  return routed != nullptr ? routed->experts : std::get<GatedMlp>(layer.feed_forward);
}

std::vector<Linear*> linears_of(Layer& layer) {
  auto& attention = std::get<Attention>(layer.mixer);
  GatedMlp& mlp = mlp_of(layer);
  std::vector<Linear*> linears{&attention.query,  &attention.key, &attention.value,
                               &attention.output, &mlp.gate,      &mlp.up,
                               &mlp.down};
  if (auto* const routed = std::get_if<RoutedExperts>(&layer.feed_forward)) {
    linears.push_back(&routed->router);
  }
  return linears;
}

class Synthetic : public ::testing::TestWithParam<const char*> {};

TEST_P(Synthetic, LeavingOutAnyBlockShows) {
  const ModelDescription model = narrow_model(GetParam(), 4);
  const Values expected = logits_of(model);
  for (int block = 0; block < 8; ++block) {
    ModelDescription changed = model;
    Layer& layer = changed.layers[block / 2];
    Linear& last = block % 2 == 0 ? std::get<Attention>(layer.mixer).output : mlp_of(layer).down;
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
  for (Layer& layer : model.layers) {
    for (Linear* linear : linears_of(layer)) {
      linear->weight = std::make_shared<Mapped>(linear->weight, perturb);
    }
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

INSTANTIATE_TEST_SUITE_P(Configs, Synthetic,
                         ::testing::Values("gpt-oss-20b", "granite-3.1-1b-a400m", "mixtral-8x7b",
                                           "qwen3-30b-a3b", "smollm2-135m-instruct"));

class SyntheticRouting : public Synthetic {};

// The last layer's router, read through the head, on the stream of all the layers before it.
TEST_P(SyntheticRouting, IsEvenAtFullDepth) {
  constexpr int kTokens = 256;
  ModelDescription model = narrow_model(GetParam(), 0);
  const Layer last = model.layers.back();
  const auto& routed = std::get<RoutedExperts>(last.feed_forward);
  model.layers.pop_back();
  model.final_norm = last.feed_forward_norm;
  model.head = routed.router;
  model.vocab_size = routed.count();
  const Values scores = logits_of(model, kTokens);
  Values loads(routed.count());
  for (int token = 0; token < kTokens; ++token) {
    std::vector<int> order = numbers(routed.count());
    std::ranges::sort(order, std::greater{},
                      [&](int i) { return scores[token * loads.size() + i]; });
    std::for_each_n(order.begin(), routed.top_k, [&](int expert) { ++loads[expert]; });
  }
  // The variance of the loads, less what chance gives to perfectly even routing.
  const double share = static_cast<double>(routed.top_k) / routed.count();
  const double mean = kTokens * share;
  const double variance = reference::dot(loads, loads) / routed.count() - mean * mean;
  const double unevenness = std::sqrt(std::max(0.0, variance - mean * (1 - share))) / mean;
  EXPECT_LT(unevenness, 0.35);
}

INSTANTIATE_TEST_SUITE_P(Configs, SyntheticRouting,
                         ::testing::Values("gpt-oss-20b", "granite-3.1-1b-a400m", "mixtral-8x7b",
                                           "qwen3-30b-a3b"));

TEST(SyntheticGptOss, EveryBiasAndTheSinksShow) {
  const ModelDescription model = narrow_model("gpt-oss-20b", 4);
  const Values expected = logits_of(model);
  for (std::size_t part = 0; part <= 8; ++part) {
    ModelDescription changed = model;
    for (Layer& layer : changed.layers) {
      (part < 8 ? linears_of(layer)[part]->bias : std::get<Attention>(layer.mixer).sinks).clear();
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

TEST(Reference, TiesGoToTheLowerExpert) {
  RoutedExperts block;
  const MatrixPtr router = synthetic_matrix("router", {1, 4, 64}, Format::affine(8), {});
  block.router = {router, {0, std::log(3.0F), 0, 0}};
  block.top_k = 2;
  ThreadPool pool(1);
  for (const auto& [rule, total] :
       {std::pair(RouterRule::softmax_of_chosen, 4.0F), {RouterRule::softmax_of_all, 6.0F}}) {
    block.rule = rule;
    const reference::Routing routing = reference::route(pool, block, {Values(64)});
    EXPECT_EQ(routing.experts, (std::vector{1, 0}));
    EXPECT_FLOAT_EQ(routing.weights[0], 3 / total);
    EXPECT_FLOAT_EQ(routing.weights[1], 1 / total);
  }
}

}  // namespace
}  // namespace moerun::fixtures
