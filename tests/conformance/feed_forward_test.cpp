// Experts, dense feed-forwards, embeddings and heads. With attention silenced a row's logits depend
// on its token alone, so the reference runs a few tokens once, and a step repeats them at random.
#include <algorithm>
#include <limits>
#include <numeric>
#include <set>

#include "conformance/harness.h"

namespace moerun::conformance {
namespace {

const std::vector<int> kTileEdges{1,  2,  7,  8,  9,  15,  16,  17,  31,
                                  32, 33, 63, 64, 65, 127, 128, 129, 300};

// Checks a step of `count` rows against `table`, the logits of the first tokens. Returns its
// tokens.
std::vector<TokenId> check_step(Backend& backend, const std::vector<float>& table, int vocab_size,
                                int count, double limit) {
  const int known = static_cast<int>(table.size()) / vocab_size;
  std::vector<TokenId> tokens = random_tokens(count, known, count);
  std::vector<float> expected;
  for (const TokenId token : tokens) {
    const auto row = table.begin() + token * vocab_size;
    expected.insert(expected.end(), row, row + vocab_size);
  }
  EXPECT_TRUE(rows_agree(logits_of(backend, tokens), expected, vocab_size, limit))
      << "in a step of " << count;
  return tokens;
}

enum class Routing : std::uint8_t {
  spread,    // Each token has its own experts.
  few,       // Only every fourth expert is ever chosen.
  the_last,  // Every token has the same experts.
  tied,      // The last two places go to the lowest of five equal logits.
};

struct Case {
  int hidden = 256;
  int width = 384;
  int experts = 5;  // 0 for a dense feed-forward.
  int top_k = 2;
  Format gate_up = kQ4;
  Format down = gate_up;
  Format router = kBf16;
  RouterRule rule = RouterRule::softmax_of_chosen;
  Routing routing = Routing::spread;
  bool biased = false;
  Activation activation{};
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
                         (test.routing == Routing::the_last && !last);
    return std::pair(shunned, random_bits(token, expert));
  });
  if (test.routing == Routing::tied) {
    std::sort(order.begin() + test.top_k - 2, order.begin() + test.top_k + 3);
  }
  return order;
}

// The router copies the first elements of a token's embedding, which hold 1.5 or more for the
// chosen experts and 0.25 or less for the rest. No rounding can bridge that.
void fix_routing(const Case& test, ModelDescription& model) {
  std::vector<float> embedding = random_values(model.vocab_size * test.hidden, 1, 1);
  for (TokenId token = 0; token < test.distinct_tokens; ++token) {
    const std::vector<int> order = preferences(test, token);
    for (int rank = 0; rank < test.experts; ++rank) {
      const float unit = random_unit(~token, rank);
      const bool tied = test.routing == Routing::tied && std::abs(rank - test.top_k) <= 2;
      const float untied = rank < test.top_k ? 1.5F + unit : 0.25F - 1.25F * unit;
      embedding[token * test.hidden + order[rank]] = tied ? 1 : untied;
    }
  }
  model.embedding = matrix_of(std::move(embedding), test.hidden);
  std::fill_n(model.layers[0].feed_forward_norm.gain.begin(), test.experts, 1);
}

ModelDescription model_of(const Case& test) {
  ModelDescription model = silent_model(test.hidden, test.hidden + 1 + test.hidden % 2);
  const int stack = std::max(test.experts, 1);
  const MatrixShape widening{stack, test.width, test.hidden};
  const GatedMlp mlp{random_linear(widening, test.gate_up, test.biased, 11),
                     random_linear(widening, test.gate_up, test.biased, 12),
                     random_linear({stack, test.hidden, test.width}, test.down, test.biased, 13),
                     test.activation};
  if (test.experts == 0) {
    model.layers[0].feed_forward = mlp;
    return model;
  }
  const Linear router{selector_matrix({1, test.experts, test.hidden}, test.router),
                      random_values(test.biased ? test.experts : 0, 0.15F, 14)};
  model.layers[0].feed_forward = RoutedExperts{router, test.rule, test.top_k, mlp};
  fix_routing(test, model);
  return model;
}

std::string label_of(const Case& test) {
  return (::testing::Message() << test.hidden << 'x' << test.width << ", top " << test.top_k
                               << " of " << test.experts << ", " << describe(test.gate_up)
                               << ", down " << describe(test.down) << ", router "
                               << describe(test.router) << ", rule " << static_cast<int>(test.rule)
                               << ", routing " << static_cast<int>(test.routing)
                               << (test.biased ? ", biased" : ""))
      .GetString();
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
  // The activation grows faster than its gate does.
  std::vector<Product> products{{test.gate_up, 1.3}, {test.gate_up}, {test.down}};
  if (test.experts == 0) {
    for (const int count : steps) {
      check_step(*backend, table, model.vocab_size, count, target.error_limit(products));
    }
    return;
  }

  products.push_back({test.router});
  for (const MoePath path : {MoePath::fused, MoePath::grouped, MoePath::gather}) {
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
      const std::vector<TokenId> tokens =
          check_step(*backend, table, model.vocab_size, count, target.error_limit(products));
      const BackendReport after = backend->report();
      EXPECT_EQ(path_name(after.moe_path), path_name(path));
      EXPECT_EQ(after.routed_blocks - before.routed_blocks, 1);
      EXPECT_EQ(after.distinct_experts - before.distinct_experts, distinct_experts(test, tokens));
      ++steps_run;
    }
    EXPECT_GT(steps_run, 0);
  }
}

TEST_P(Conformance, ExpertsInEveryFormat) {
  for (const Format& format : all_formats()) {
    check(*this, {.gate_up = format, .router = format});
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
}

TEST_P(Conformance, ExpertsRoundTileEdges) {
  for (const Format& format : {kQ4, Format::mxfp4(), kBf16}) {
    for (const Routing routing : {Routing::spread, Routing::the_last}) {
      check(*this, {.hidden = 192,
                    .width = 320,
                    .experts = 7,
                    .top_k = routing == Routing::spread ? 3 : 1,
                    .gate_up = format,
                    .routing = routing,
                    .steps = kTileEdges});
    }
  }
}

TEST_P(Conformance, ExpertsOfAnOddNumberOfGroups) {
  for (const Format& format : {Format::affine(4, 32), Format::affine(8, 32), Format::mxfp4()}) {
    check(*this, {.hidden = 160, .width = 96, .gate_up = format, .router = format});
    check(*this, {.hidden = 224, .width = 32, .gate_up = format, .biased = true});
  }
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
                .gpu_steps = {8, 65, 512, 2000}});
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
    check(*this, {.experts = 0, .gate_up = format});
  }
  check(*this, {.hidden = 576, .width = 1536, .experts = 0, .down = kQ8, .steps = kTileEdges});
  check(*this, {.hidden = 136, .width = 72, .experts = 0, .gate_up = kBf16, .steps = kTileEdges});
  check(*this, {.experts = 0, .biased = true, .activation = kClamped});
}

TEST_P(Conformance, EmbeddingAndHeadInEveryFormat) {
  constexpr int kHidden = 384;
  constexpr int kVocab = 259;
  for (const Format& format : all_formats()) {
    for (const bool tied : {false, true}) {
      const std::string label = describe(format) + (tied ? ", tied" : "");
      SCOPED_TRACE(label);
      ModelDescription model = silent_model(kHidden, kVocab);
      model.embedding_scale = 12;
      model.final_norm = random_norm(kHidden, 4);
      model.embedding = random_matrix({1, kVocab, kHidden}, format, 5);
      model.head = random_linear({1, kVocab, kHidden}, format, !tied, 6);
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
