// Experts, dense feed-forwards, embeddings and heads. With attention silenced a row's logits depend
// on its token alone, so the reference runs a few tokens once, and a step repeats them at random.
#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>
#include <set>

#include "conformance/harness.h"

namespace moerun::conformance {
namespace {

const std::vector<int> kBandEdges{1,  2,  7,  8,  9,  15, 16, 17,  24,  25,  31,
                                  32, 33, 48, 49, 63, 64, 65, 127, 128, 129, 300};

// The tokens of a step of `count` rows, among the first `known`.
std::vector<TokenId> step_tokens(int count, int known) {
  return random_tokens(count, known, count);
}

// Checks a step against `table`, the logits of the first tokens, and returns its logits.
std::vector<float> check_step(Backend& backend, const std::vector<float>& table, int vocab_size,
                              int count, double limit) {
  const std::vector<TokenId> tokens =
      step_tokens(count, static_cast<int>(table.size()) / vocab_size);
  std::vector<float> expected;
  for (const TokenId token : tokens) {
    const auto row = table.begin() + token * vocab_size;
    expected.insert(expected.end(), row, row + vocab_size);
  }
  std::vector<float> logits = logits_of(backend, tokens);
  EXPECT_TRUE(rows_agree(logits, expected, vocab_size, limit)) << "in a step of " << count;
  return logits;
}

enum class Routing : std::uint8_t {
  spread,    // Each token has its own experts.
  few,       // Only every fourth expert is ever chosen.
  the_last,  // Every token has the same experts.
  tied,      // The last two places go to the lowest of five equal logits.
  vetoed,    // A selection bias bars every third expert, one of which has the largest logit.
};

struct Case {
  int hidden = 256;
  int width = 384;
  int experts = 5;  // 0 for a dense feed-forward.
  int top_k = 2;
  Format gate_up = kQ4;
  std::optional<Format> up{};  // If it differs from gate, in the shared expert too.
  Format down = gate_up;
  Format router = kBf16;
  RouterRule rule = RouterRule::softmax_of_chosen;
  Routing routing = Routing::spread;
  bool biased = false;
  Activation activation{};
  float jitter = 0;
  float weight_scale = 1;
  int shared_width = 0;
  Format shared = gate_up;
  std::optional<Format> shared_gate{};
  bool layer_norm = false;
  int distinct_tokens = 23;
  std::vector<int> steps{1, 3, 40};
  std::vector<int> gpu_steps{};  // Further ones, too slow for a CPU.
};

// The clamps are low enough that a good share of the values meets them.
constexpr Activation kClamped{1.702F, 1.25F, 1};

// The experts in a token's order of preference.
std::vector<int> preferences(const Case& test, TokenId token) {
  std::vector<int> order = first_numbers(test.experts);
  std::ranges::sort(order, {}, [&](int expert) {
    const bool last = expert >= test.experts - test.top_k;
    const bool shunned = (test.routing == Routing::few && expert % 4 != 1) ||
                         (test.routing == Routing::vetoed && expert % 3 == 0) ||
                         (test.routing == Routing::the_last && !last);
    return std::pair(shunned, random_bits(token, expert));
  });
  if (test.routing == Routing::tied) {
    std::sort(order.begin() + test.top_k - 2, order.begin() + test.top_k + 3);
  }
  return order;
}

// What the router sees of a token's expert: 1.5 or more if it is chosen, and for most others 0.25
// or less. No rounding can bridge the gaps.
float logit_of(const Case& test, TokenId token, int rank) {
  const float unit = random_unit(~token, rank);
  if (test.routing == Routing::tied && std::abs(rank - test.top_k) <= 2) {
    return 1;
  }
  if (test.routing == Routing::vetoed && rank == test.experts - 1) {
    return 3.5F;
  }
  // Here the order of the chosen matters too, and the runner-up is a rival under a large jitter.
  if (test.rule == RouterRule::sparsemixer && rank <= test.top_k) {
    const float place = (static_cast<float>(rank) + unit / 2) / static_cast<float>(test.top_k);
    return rank == test.top_k ? 1.25F : 2.5F - place;
  }
  return rank < test.top_k ? 1.5F + unit : 0.25F - 1.25F * unit;
}

// The router copies the first elements of a token's embedding.
MatrixPtr embedding_of(const Case& test, int vocab_size) {
  std::vector<float> embedding = random_values(vocab_size * test.hidden, 1, 1);
  for (TokenId token = 0; token < test.distinct_tokens; ++token) {
    const std::vector<int> order = preferences(test, token);
    for (int rank = 0; rank < test.experts; ++rank) {
      embedding[token * test.hidden + order[rank]] = logit_of(test, token, rank);
    }
  }
  if (test.layer_norm) {
    std::ranges::transform(embedding, embedding.begin(), [](float value) { return value + 1; });
  }
  return embedding_table(std::move(embedding), test.hidden);
}

GatedMlp mlp_of(const Case& test, int stack, int width, std::pair<Format, Format> formats,
                std::uint64_t seed) {
  const auto& [gate_up, down] = formats;
  return {
      random_linear({stack, width, test.hidden}, gate_up, test.biased, seed),
      random_linear({stack, width, test.hidden}, test.up.value_or(gate_up), test.biased, seed + 1),
      random_linear({stack, test.hidden, width}, down, test.biased, seed + 2), test.activation};
}

RoutedExperts routed_experts(const Case& test, const GatedMlp& experts) {
  const Linear router{selector_matrix({1, test.experts, test.hidden}, test.router),
                      random_values(test.biased ? test.experts : 0, 0.15F, 14)};
  RoutedExperts block{router, test.rule, test.top_k, experts};
  block.jitter = test.jitter;
  block.weight_scale = test.weight_scale;
  for (int expert = 0; test.routing == Routing::vetoed && expert < test.experts; ++expert) {
    block.selection_bias.push_back(expert % 3 == 0 ? -0.5F : 0.4F + 0.1F * random_unit(15, expert));
  }
  if (test.shared_width > 0) {
    SharedExpert shared{mlp_of(test, 1, test.shared_width, {test.shared, test.shared}, 16)};
    if (test.shared_gate) {
      shared.gate = random_linear({1, 1, test.hidden}, *test.shared_gate, test.biased, 19);
    }
    block.shared = shared;
  }
  return block;
}

ModelDescription model_of(const Case& test) {
  ModelDescription model = silent_model(test.hidden, test.hidden + 1 + test.hidden % 2);
  model.embedding = embedding_of(test, model.vocab_size);
  Branch& branch = feed_forward_branch(model);
  std::fill_n(branch.norm.gain.begin(), test.experts, 1);
  if (test.layer_norm) {
    add_bias(branch.norm, 9);
    add_bias(model.final_norm, 10);
  }
  const GatedMlp mlp =
      mlp_of(test, std::max(test.experts, 1), test.width, {test.gate_up, test.down}, 11);
  branch.operation = test.experts == 0 ? Operation(mlp) : routed_experts(test, mlp);
  return model;
}

std::string label_of(const Case& test) {
  ::testing::Message label;
  label << test.hidden << 'x' << test.width << ", top " << test.top_k << " of " << test.experts
        << ", " << describe(test.gate_up) << (test.up ? " and " + describe(*test.up) : "")
        << ", down " << describe(test.down) << ", router " << describe(test.router) << ", rule "
        << static_cast<int>(test.rule) << ", routing " << static_cast<int>(test.routing)
        << ", jitter " << test.jitter << ", weights times " << test.weight_scale
        << (test.biased ? ", biased" : "") << (test.layer_norm ? ", LayerNorm" : "");
  if (test.shared_width > 0) {
    label << ", shared " << test.shared_width << " in " << describe(test.shared)
          << (test.shared_gate ? " gated by " + describe(*test.shared_gate) : "");
  }
  return label.GetString();
}

double limit_of(const Conformance& target, const Case& test) {
  // The activation grows faster than its gate does.
  std::vector<Product> products{{test.gate_up, 1.3}, {test.up.value_or(test.gate_up)}, {test.down}};
  if (test.experts == 0) {
    return target.error_limit(products);
  }
  products.push_back({test.router});
  const double routed = target.error_limit(products);
  if (test.shared_width == 0) {
    return routed;
  }
  // The relative error of a sum is at most that of its worse part.
  products = {{test.shared, 1.3}, {test.up.value_or(test.shared)}, {test.shared}};
  if (test.shared_gate) {
    products.push_back({*test.shared_gate});
  }
  return std::max(routed, target.error_limit(products));
}

std::int64_t distinct_experts(const Case& test, const std::vector<TokenId>& tokens) {
  std::set<int> experts;
  for (const TokenId token : std::set(tokens.begin(), tokens.end())) {
    const std::vector<int> order = preferences(test, token);
    experts.insert(order.begin(), order.begin() + test.top_k);
  }
  return std::ssize(experts);
}

// Runs the steps on every path that takes them.
void check(const Conformance& target, const Case& test) {
  const std::string label = label_of(test);
  SCOPED_TRACE(label);
  std::vector<int> steps = test.steps;
  if (target.on_gpu()) {
    steps.insert(steps.end(), test.gpu_steps.begin(), test.gpu_steps.end());
  }
  const ModelDescription model = model_of(test);
  const auto& table = reference_logits(label, model, first_numbers(test.distinct_tokens));
  const auto backend = target.load(model, capacity_for(std::ranges::max(steps)));
  const double limit = limit_of(target, test);
  if (test.experts == 0) {
    for (const int count : steps) {
      check_step(*backend, table, model.vocab_size, count, limit);
    }
    return;
  }

  std::map<int, std::vector<float>> gathered;
  for (const MoePath path : {MoePath::gather, MoePath::fused, MoePath::grouped}) {
    SCOPED_TRACE(path_name(path));
    const KernelPolicy policy = target.policy({path == MoePath::fused, path == MoePath::grouped,
                                               std::numeric_limits<int>::max(), std::nullopt});
    backend->set_policy(policy);
    int steps_run = 0;
    for (const int count : steps) {
      if (choose_moe_path(policy, test.width, count).path != path) {
        continue;
      }
      const BackendReport before = backend->report();
      const std::vector<float> logits = check_step(*backend, table, model.vocab_size, count, limit);
      if (path == MoePath::gather) {
        gathered[count] = logits;
      } else {
        // Each path has errors of its own.
        EXPECT_TRUE(rows_agree(logits, gathered[count], model.vocab_size, std::sqrt(2.0) * limit))
            << "against gather, in a step of " << count;
      }
      const BackendReport after = backend->report();
      EXPECT_EQ(path_name(after.moe_path), path_name(path));
      EXPECT_EQ(after.routed_blocks - before.routed_blocks, 1);
      EXPECT_EQ(after.distinct_experts - before.distinct_experts,
                distinct_experts(test, step_tokens(count, test.distinct_tokens)));
      ++steps_run;
    }
    EXPECT_GT(steps_run, 0);
  }
}

TEST_P(Conformance, ExpertsInEveryFormat) {
  for (const Format& format : all_formats()) {
    check(*this, {.width = width_for(format, 384),
                  .gate_up = format,
                  .router = format_of_selectors(format)});
  }
}

TEST_P(Conformance, ExpertsWithBiasesAndClamps) {
  for (const Format& format : {kQ4, kQ8, Format::mxfp4(), kBf16}) {
    check(*this, {.gate_up = format, .router = kQ8, .biased = true, .activation = kClamped});
  }
}

TEST_P(Conformance, ExpertsWhoseDownHasAnotherFormat) {
  check(*this, {.gate_up = kQ4, .down = kQ8});
  check(*this, {.gate_up = kBf16, .down = Format::mxfp4()});
  check(*this, {.gate_up = Format::affine(8, 128), .down = Format::floats(FloatType::f16)});
  check(*this, {.gate_up = Format::mxfp4(), .down = Format::affine(4, 32, FloatType::f16)});
  check(*this, {.gate_up = Format::affine(3), .down = Format::affine(6)});
  check(*this, {.gate_up = Format::nvfp4(), .down = Format::mxfp8()});
}

TEST_P(Conformance, ExpertsWhoseUpHasAnotherFormat) {
  constexpr Format kQ4K = Format::nested_affine(4);
  check(*this, {.width = 256, .gate_up = kQ4K, .up = Format::nested_centred(6)});
  check(*this, {.gate_up = Format::nvfp4(), .up = Format::nvfp4().with_row_scales()});
  check(*this, {.gate_up = kQ4, .up = kBf16, .biased = true, .shared_width = 128});
  check(*this, {.experts = 0, .gate_up = Format::fp8(), .up = Format::centred(8)});
}

// They multiply neither a bias nor, twice, a weight that the router puts on the input.
TEST_P(Conformance, ExpertsWithRowScalesAndBiases) {
  for (const Format& format : {Format::nvfp4(), Format::fp8(32)}) {
    Case test{.hidden = 160, .width = 96, .gate_up = format.with_row_scales(), .biased = true};
    check(*this, test);
    test.rule = RouterRule::sigmoid_on_input;
    test.shared_width = 96;
    check(*this, test);
  }
}

// A GPU makes these itself.
TEST_P(Conformance, SyntheticExpertsInEveryFormat) {
  for (const Format& format : all_formats()) {
    if (format.type == FloatType::bf16 || format.encoding != Encoding::affine) {
      check(*this, {.hidden = 1024,
                    .width = 1024,
                    .experts = 2,
                    .gate_up = format,
                    .distinct_tokens = 3,
                    .steps = {1, 9}});
    }
  }
}

TEST_P(Conformance, ExpertsRoundBandEdges) {
  for (const Format& format : {kQ4, Format::mxfp4(), kBf16}) {
    for (const Routing routing : {Routing::spread, Routing::the_last}) {
      check(*this, {.hidden = 192,
                    .width = 320,
                    .experts = 7,
                    .top_k = routing == Routing::spread ? 3 : 1,
                    .gate_up = format,
                    .routing = routing,
                    .steps = kBandEdges});
    }
  }
}

// On Hopper these fill the persistent product, and the matrices end in four and in eight strips.
TEST_P(Conformance, ExpertsOfALongPromptWhoseMatricesEndInFewStrips) {
  for (const int shared_width : {0, 192}) {
    check(*this, {.hidden = 320,
                  .width = 192,
                  .experts = 48,
                  .top_k = 3,
                  .biased = shared_width == 0,
                  .shared_width = shared_width,
                  .gpu_steps = {2201}});
  }
}

TEST_P(Conformance, ExpertsOfAnOddNumberOfGroups) {
  for (const Format& format :
       {Format::affine(4, 32), Format::affine(8, 32), Format::mxfp4(), Format::affine(3, 32),
        Format::affine(5, 32), Format::mxfp8(), Format::centred(5), Format::centred(8),
        Format::zero_point(4, 32, FloatType::f16)}) {
    check(*this, {.hidden = 160, .width = 96, .gate_up = format, .router = format});
    check(*this, {.hidden = 224, .width = 32, .gate_up = format, .biased = true});
  }
  check(*this, {.hidden = 160, .width = 96, .gate_up = Format::table()});
  check(*this, {.hidden = 208, .width = 80, .gate_up = Format::nvfp4(), .router = Format::nvfp4()});
}

TEST_P(Conformance, FloatExpertsOfAnyWidth) {
  for (const FloatType type : {FloatType::bf16, FloatType::f16, FloatType::f32}) {
    check(*this, {.hidden = 136, .width = 72, .gate_up = Format::floats(type)});
    check(*this, {.hidden = 101, .width = 77, .gate_up = Format::floats(type), .biased = true});
  }
  check(*this, {.hidden = 128, .width = 77, .gate_up = kQ4, .down = kBf16});
}

TEST_P(Conformance, ExpertsThatGetNoRows) {
  check(*this, {.width = 64, .experts = 37, .top_k = 4, .routing = Routing::few});
  check(*this, {.width = 64, .experts = 37, .top_k = 4, .routing = Routing::the_last});
}

TEST_P(Conformance, RouterRules) {
  for (const RouterRule rule : {RouterRule::softmax_of_chosen, RouterRule::softmax_of_all}) {
    for (const auto& [experts, top_k] : {std::pair(1, 1), {4, 4}, {9, 1}, {40, 8}, {131, 10}}) {
      check(*this, {.width = 64, .experts = experts, .top_k = top_k, .rule = rule, .biased = true});
    }
  }
}

TEST_P(Conformance, RouterWithSigmoids) {
  for (const auto& [experts, top_k] : {std::pair(5, 1), {32, 4}, {131, 10}}) {
    Case test{.width = 64, .experts = experts, .top_k = top_k, .gate_up = kBf16};
    test.rule = RouterRule::sigmoid_on_input;
    check(*this, test);
    test.rule = RouterRule::sigmoid_of_chosen;
    check(*this, test);
    test.routing = Routing::vetoed;
    test.weight_scale = 2.5F;
    check(*this, test);
  }
  // The weight scales an expert's input, but not its biases.
  check(*this, {.rule = RouterRule::sigmoid_on_input, .biased = true, .weight_scale = 1.5F});
}

TEST_P(Conformance, RouterWithSparsemixer) {
  // Under the small jitter no expert has a rival, and every weight is one.
  for (const float jitter : {0.01F, 0.32F}) {
    for (const auto& [experts, top_k] : {std::pair(2, 2), {16, 2}, {70, 3}}) {
      check(*this, {.width = 64,
                    .experts = experts,
                    .top_k = top_k,
                    .rule = RouterRule::sparsemixer,
                    .jitter = jitter});
    }
  }
}

TEST_P(Conformance, RouterOverHundredsOfExperts) {
  for (const int experts : {256, 300}) {
    Case test{.hidden = 384, .width = 64, .experts = experts, .top_k = 8, .distinct_tokens = 11};
    test.gpu_steps = {8, 300};
    test.routing = Routing::the_last;
    check(*this, test);
    test.routing = Routing::spread;
    test.rule = RouterRule::softmax_of_all;
    test.weight_scale = 8;
    check(*this, test);
    test.routing = Routing::vetoed;
    test.rule = RouterRule::sigmoid_of_chosen;
    test.shared_width = 64;
    test.shared_gate = kBf16;
    check(*this, test);
  }
}

TEST_P(Conformance, SharedExperts) {
  const std::vector<std::pair<int, Format>> shapes{{128, kQ4}, {256, kQ4}, {192, kQ4},
                                                   {64, kQ4},  {128, kQ8}, {77, kBf16}};
  for (const auto& [width, format] : shapes) {
    for (const std::optional<Format> gate : {std::optional<Format>(), {kBf16}, {kQ8}}) {
      check(*this, {.width = 128, .shared_width = width, .shared = format, .shared_gate = gate});
    }
  }
  check(*this, {.width = 128, .biased = true, .shared_width = 128, .shared_gate = kBf16});
  check(*this, {.width = 96, .gate_up = Format::mxfp4(), .shared_width = 192});
  check(*this, {.width = 64, .experts = 40, .top_k = 31, .shared_width = 128});
  check(*this, {.width = 64, .shared_width = 128, .shared_gate = kBf16, .steps = kBandEdges});
}

// Neither a routed expert's weight nor its scaled input reaches the shared one.
TEST_P(Conformance, SharedExpertsUnderEveryRule) {
  for (const RouterRule rule :
       {RouterRule::softmax_of_chosen, RouterRule::softmax_of_all, RouterRule::sigmoid_of_chosen,
        RouterRule::sparsemixer, RouterRule::sigmoid_on_input}) {
    for (const int width : {128, 192}) {
      Case test{.width = 128, .rule = rule, .weight_scale = 1.5F, .shared_width = width};
      check(*this, test);
      test.shared_gate = kBf16;
      check(*this, test);
    }
  }
}

TEST_P(Conformance, FeedForwardBetweenLayerNorms) {
  check(*this, {.layer_norm = true});
  check(*this, {.shared_width = 192, .layer_norm = true});
  check(*this, {.hidden = 101, .width = 128, .gate_up = kBf16, .layer_norm = true});
  check(*this, {.experts = 0, .layer_norm = true});
}

TEST_P(Conformance, RouterTiesGoToTheLowerIndex) {
  check(*this, {.width = 64, .experts = 5, .top_k = 2, .routing = Routing::tied});
  check(*this, {.width = 64, .experts = 128, .top_k = 8, .routing = Routing::tied});
}

TEST_P(Conformance, ExpertsOfQwen3At30B) {
  check(*this, {.hidden = 2048,
                .width = 768,
                .experts = 128,
                .top_k = 8,
                .router = kQ8,
                .distinct_tokens = 11,
                .steps = {1, 2, 19},
                .gpu_steps = {8, 65, 112, 512, 2200}});
}

TEST_P(Conformance, ExpertsOfGptOss) {
  check(*this, {.hidden = 2880,
                .width = 2880,
                .experts = on_gpu() ? 32 : 6,
                .top_k = 4,
                .gate_up = Format::mxfp4(),
                .router = kQ8,
                .biased = true,
                .activation = kClamped,
                .distinct_tokens = 5,
                .steps = {1, 9},
                .gpu_steps = {2, 8, 65, 512, 2000}});
}

TEST_P(Conformance, ExpertsPastFourGibibytesOfAStack) {
  Case test{.hidden = 2880,
            .width = 5760,
            .experts = 512,
            .top_k = 4,
            .gate_up = Format::mxfp4(),
            .router = kQ8,
            .distinct_tokens = 4,
            .steps = {1, 8, 65}};
  const std::int64_t matrix_bytes = test.width * test.gate_up.row_bytes(test.hidden);
  ASSERT_GT((test.experts - test.top_k) * matrix_bytes, std::int64_t{1} << 32);
  if (!on_gpu() || free_bytes() < 4 * matrix_bytes * test.experts) {
    GTEST_SKIP() << "needs a GPU with 18 GB free";
  }
  for (const Routing routing : {Routing::spread, Routing::the_last}) {
    test.routing = routing;
    check(*this, test);
  }
}

TEST_P(Conformance, ExpertsOfGranite4Tiny) {
  check(*this, {.hidden = 1536,
                .width = 512,
                .experts = 64,
                .top_k = 6,
                .router = kQ8,
                .shared_width = 1024,
                .distinct_tokens = 7,
                .steps = {1, 2, 19},
                .gpu_steps = {8, 65, 112, 512, 2200}});
}

TEST_P(Conformance, ExpertsOfMixtral) {
  check(*this, {.hidden = 4096,
                .width = 14336,
                .experts = on_gpu() ? 8 : 2,
                .router = kQ8,
                .distinct_tokens = 3,
                .steps = {1, 5},
                .gpu_steps = {2, 8, 65, 600}});
}

TEST_P(Conformance, DenseFeedForward) {
  for (const Format& format : all_formats()) {
    check(*this, {.width = width_for(format, 384), .experts = 0, .gate_up = format});
  }
  check(*this, {.hidden = 576, .width = 1536, .experts = 0, .down = kQ8, .steps = kBandEdges});
  check(*this, {.hidden = 136, .width = 72, .experts = 0, .gate_up = kBf16, .steps = kBandEdges});
  check(*this, {.experts = 0, .biased = true, .activation = kClamped});
}

// On a GPU, a product of this size has its columns split and its rows tiled in several ways.
TEST_P(Conformance, DenseFeedForwardAtTheSizeOfQwen3sAttention) {
  for (const Format& format : {kQ4, kQ8, Format::mxfp4(), kBf16}) {
    check(*this, {.hidden = 2048,
                  .width = 4096,
                  .experts = 0,
                  .gate_up = format,
                  .distinct_tokens = 7,
                  .steps = {9},
                  .gpu_steps = kBandEdges});
  }
}

TEST_P(Conformance, EmbeddingAndHeadInEveryFormat) {
  constexpr int kVocab = 259;
  for (const Format& format : all_formats()) {
    const int hidden = width_for(format, 384);
    for (const bool tied : {false, true}) {
      const std::string label = describe(format) + (tied ? ", tied" : "");
      SCOPED_TRACE(label);
      ModelDescription model = silent_model(hidden, kVocab);
      model.embedding_scale = 12;
      model.final_norm = random_norm(hidden, 4);
      model.embedding = random_matrix({1, kVocab, hidden}, format, 5);
      model.head = random_linear({1, kVocab, hidden}, format, !tied, 6);
      if (tied) {
        model.head.weight = model.embedding;
      }
      const auto& table = reference_logits(label, model, first_numbers(kVocab));
      const auto backend = load(model, capacity_for(70));
      for (const int count : {1, 3, 70}) {
        check_step(*backend, table, kVocab, count, error_limit({{format}}));
      }
    }
  }
}

}  // namespace
}  // namespace moerun::conformance
