// Lists of blocks: their branches, norms and streams, and the rarer kinds of feed-forward.
#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <tuple>

#include "conformance/harness.h"
#include "conformance/schedule.h"

namespace moerun::conformance {
namespace {

constexpr int kHidden = 192;

Attention attention_with(int head_size, float theta, std::uint64_t seed) {
  Attention block;
  block.heads = 2;
  block.kv_heads = 1;
  block.head_size = head_size;
  block.scale = 1 / std::sqrt(static_cast<float>(head_size));
  Rope rope;
  for (int pair = 0; pair < head_size / 2; ++pair) {
    rope.frequencies.push_back(std::pow(theta, -2.0F * pair / head_size));
  }
  block.rope = std::make_shared<Rope>(rope);
  block.query = random_linear({1, 2 * head_size, kHidden}, kQ8, false, seed);
  block.key = random_linear({1, head_size, kHidden}, kQ8, false, seed + 1);
  block.value = random_linear({1, head_size, kHidden}, kQ8, false, seed + 2);
  block.output = random_linear({1, kHidden, 2 * head_size}, kQ8, false, seed + 3);
  return block;
}

GatedMlp mlp_with(int experts, const Format& gate, const Format& up, std::uint64_t seed) {
  return {random_linear({experts, 128, kHidden}, gate, true, seed),
          random_linear({experts, 128, kHidden}, up, true, seed + 1),
          random_linear({experts, kHidden, 128}, kQ4, false, seed + 2),
          {}};
}

// Every expert is chosen, so rounding changes no route. The shared one is a second stack.
RoutedExperts experts_with(const Format& gate, const Format& up, std::uint64_t seed) {
  RoutedExperts block{random_linear({1, 3, kHidden}, kQ8, false, seed),
                      RouterRule::softmax_of_chosen, 3, mlp_with(3, gate, up, seed + 1)};
  block.shared = SharedExpert{mlp_with(1, kQ8, kQ8, seed + 4)};
  return block;
}

Branch branch_of(Operation operation, std::uint64_t seed, bool has_norm_after = false) {
  return {random_norm(kHidden, seed), std::move(operation),
          has_norm_after ? std::optional(random_norm(kHidden, seed + 1)) : std::nullopt};
}

// `products` is the most that lie one after another.
Subject subject_of(const Conformance& target, const std::string& label, std::vector<Block> blocks,
                   int products) {
  ModelDescription model = silent_model(kHidden, std::max(kScheduleVocab, kHidden + 1));
  model.embedding_scale = 1;
  model.blocks = std::move(blocks);
  return {label, model, target.error_limit(std::vector<Product>(products, {kQ4}))};
}

// Ragged steps, on every path of every product.
Schedule steps() {
  return {{{0, 70}, {1, 5}}, {{0, 1}}, {{0, 1}, {1, 1}}, {{0, 1}, {1, 9}}, {{0, 1}, {1, 1}}};
}

Subject general_blocks(const Conformance& target) {
  return subject_of(
      target, "general",
      {{0, {branch_of(attention_with(64, 100, 1), 10, true)}, 0.8F},
       {0,
        {branch_of(mlp_with(1, kQ4, kQ4, 20), 30, true),
         branch_of(experts_with(kQ4, kQ4, 40), 50, true)},
        0.6F,
        random_norm(kHidden, 60),
        1.4F},
       {1, {branch_of(attention_with(128, 1e4F, 70), 80)}},
       {2,
        {branch_of(attention_with(64, 10, 90), 100), branch_of(mlp_with(1, kQ4, kQ4, 110), 120)}}},
      8);
}

TEST_P(Conformance, BranchesNormsAfterThemAndRopeTablesOfTheirOwn) {
  check_schedule(*this, general_blocks(*this), steps());
}

TEST_P(Conformance, GateAndUpInDifferentFormats) {
  const std::vector<Block> blocks{{0, {branch_of(mlp_with(1, kQ4, kQ8, 1), 10)}},
                                  {1, {branch_of(experts_with(kQ8, kBf16, 20), 30)}}};
  check_schedule(*this, subject_of(*this, "mixed", blocks, 4), steps());
}

constexpr int kRoutedExperts = 12;

// Four layers whose experts differ in size, with each kind of shared expert.
ModelDescription routed_model(const Conformance& target) {
  std::vector<Block> blocks;
  for (const Format& up : {kQ4, kQ8, kQ4, kQ4}) {
    const int layer = static_cast<int>(blocks.size()) / 2;
    const int seed = 100 * layer;
    RoutedExperts experts{random_linear({1, kRoutedExperts, kHidden}, kQ8, false, seed),
                          RouterRule::softmax_of_all, 3,
                          mlp_with(kRoutedExperts, kQ4, up, seed + 1)};
    if (layer >= 2) {
      const Format& shared = layer == 2 ? kQ4 : kQ8;
      experts.shared = SharedExpert{mlp_with(1, shared, shared, seed + 10)};
    }
    blocks.push_back({layer, {branch_of(attention_with(64, 100, seed + 20), seed + 30)}});
    blocks.push_back({layer, {branch_of(experts, seed + 40)}});
  }
  return subject_of(target, "routed", blocks, 0).model;
}

// A prompt that streams the experts, one that fetches them, decode, and ragged steps.
Schedule offloading_steps() {
  Schedule schedule = then_one_by_one({{{0, 140}}, {{1, 20}}}, 5);
  schedule.insert(schedule.end(),
                  {{{0, 1}, {1, 1}}, {{0, 1}, {1, 3}}, {{1, 129}, {0, 1}}, {{1, 1}}});
  return schedule;
}

void check_stages(const Conformance& target, const ModelDescription& model,
                  const Schedule& schedule, const std::vector<std::vector<StagePlan>>& placements) {
  Capacity capacity = capacity_for(schedule);
  const std::vector<float> resident = logits_of(*target.load(model, capacity), model, schedule);
  for (std::size_t index = 0; index < placements.size(); ++index) {
    capacity.stages = placements[index];
    const auto backend = target.load(model, capacity);
    EXPECT_TRUE(rows_agree(logits_of(*backend, model, schedule), resident, model.vocab_size, 0))
        << "placement " << index;
    EXPECT_EQ(backend->report().missed_experts > 0, capacity.has_experts_on_host());
  }
}

TEST_P(Conformance, ExpertsOnTheHostGiveTheSameBits) {
  if (!on_gpu()) {
    GTEST_SKIP() << "only a GPU caches experts";
  }
  const BlockRange all{0, 8};
  check_stages(*this, routed_model(*this), offloading_steps(),
               {{{all, 0}}, {{all, 3}}, {{all, 5, 1}}, {{all, kRoutedExperts - 2}}});
}

TEST_P(Conformance, ExpertsThatAreNotPinnedGiveTheSameBits) {
  if (!on_gpu()) {
    GTEST_SKIP() << "only a GPU caches experts";
  }
  setenv("MOERUN_MAX_PINNED", "1MB", 1);
  check_stages(*this, routed_model(*this), offloading_steps(), {{{{0, 8}, 3}}});
  unsetenv("MOERUN_MAX_PINNED");
}

TEST_P(Conformance, StagesGiveTheSameBits) {
  if (!on_gpu()) {
    GTEST_SKIP() << "only GPUs have stages";
  }
  check_stages(*this, routed_model(*this), offloading_steps(),
               {{{{0, 4}}, {{4, 8}}}, {{{0, 1}}, {{1, 5}, 2}, {{5, 8}, 4}}});
  check_stages(*this, general_blocks(*this).model, steps(), {{{{0, 2}}, {{2, 4}}}});
}

Subject subject_of(const Conformance& target, const std::string& label, Operation operation,
                   int products) {
  return subject_of(target, label, {{0, {branch_of(std::move(operation), 10)}, 0.9F}}, products);
}

// A bias makes three of the seven experts win for every token, which no rounding changes.
RoutedExperts chosen_experts(int inputs, int width, const Format& format) {
  RoutedExperts block{random_linear({1, 7, kHidden}, kQ8, false, 1),
                      RouterRule::softmax_of_chosen,
                      3,
                      {random_linear({7, width, inputs}, format, false, 2),
                       random_linear({7, width, inputs}, format, false, 3),
                       random_linear({7, inputs, width}, format, false, 4),
                       {}}};
  block.router.bias = {-12, 0, -12, -12, 0, -12, 0};
  return block;
}

void set_activation(GatedMlp& mlp, Curve curve, bool has_gate) {
  mlp.activation.curve = curve;
  mlp.gate = has_gate ? mlp.gate : Linear{};
}

TEST_P(Conformance, EachCurveWithAndWithoutAGate) {
  for (const auto& [curve, has_gate] : {std::pair(Curve::gelu, true),
                                        {Curve::relu_squared, false},
                                        {Curve::relu_squared, true},
                                        {Curve::swish, false}}) {
    const std::string label = std::to_string(static_cast<int>(curve)) + (has_gate ? " gated" : "");
    RoutedExperts routed = chosen_experts(kHidden, 192, kQ4);
    routed.shared = SharedExpert{mlp_with(1, kQ4, kQ4, 5)};
    set_activation(routed.experts, curve, has_gate);
    set_activation(routed.shared->mlp, curve, has_gate);
    check_schedule(*this, subject_of(*this, label + " dense", routed.shared->mlp, 6), steps());
    check_schedule(*this, subject_of(*this, label, routed, 6), steps());
  }
}

// GELU differs from a sharpened SiLU by 2% at most, which only exact products can show.
TEST_P(Conformance, GeluIsExact) {
  const Linear same{selector_matrix({1, kHidden, kHidden}, kBf16), {}};
  Subject subject =
      subject_of(*this, "gelu", GatedMlp{same, same, same, {.curve = Curve::gelu}}, 0);
  subject.limit = error_limit({{kBf16}, {kBf16}, {kBf16}});
  check_schedule(*this, subject, steps());
}

TEST_P(Conformance, ARouterWithItsOwnNormAndAScaleForEachExpert) {
  RoutedExperts block = chosen_experts(kHidden, 64, kQ4);
  block.router_norm = Norm{random_values(kHidden, 1, 6), 0.5F};
  block.expert_scales = {9, 0.5F, 9, 9, -1.5F, 9, 2};
  block.shared =
      SharedExpert{mlp_with(1, kQ4, kQ4, 7), random_linear({1, 1, kHidden}, kQ8, false, 11)};
  check_schedule(*this, subject_of(*this, "own norm", block, 5), steps());
}

TEST_P(Conformance, ARouterWithItsOwnEpsilon) {
  RoutedExperts block = chosen_experts(kHidden, 64, kQ4);
  block.rule = RouterRule::sigmoid_of_chosen;
  block.sum_epsilon = 1e-20F;
  for (float& bias : block.router.bias) {
    bias -= 17;  // The sigmoids are then far below the usual epsilon.
  }
  check_schedule(*this, subject_of(*this, "epsilon", block, 4), steps());
}

TEST_P(Conformance, LatentExperts) {
  for (const auto& [latent, format] : {std::pair(64, kQ4), {320, kQ8}, {72, kBf16}}) {
    RoutedExperts block = chosen_experts(latent, 192, format);
    block.latent = Latent{random_linear({1, latent, kHidden}, kQ8, true, 5),
                          random_linear({1, kHidden, latent}, format, true, 6)};
    block.weight_scale = 2.5F;
    if (latent != 320) {
      block.shared = SharedExpert{mlp_with(1, kQ4, kQ4, 7)};
    }
    check_schedule(*this, subject_of(*this, std::to_string(latent), block, 8), steps());
  }
}

TEST_P(Conformance, CappedLogits) {
  Subject subject = subject_of(*this, "capped", mlp_with(1, kQ4, kQ4, 1), 3);
  subject.model.logit_cap = 1.5F;
  check_schedule(*this, subject, steps());
}

Norm stream_norm(int streams, float gain, std::uint64_t seed) {
  Norm norm = random_norm(streams * kHidden, seed);
  norm.groups = streams;
  std::ranges::transform(norm.gain, norm.gain.begin(), [gain](float own) { return gain * own; });
  return norm;
}

StreamMix mix_of(int streams, int rank, const Format& format, std::uint64_t seed) {
  return {random_linear({1, rank, streams * kHidden}, kQ8, false, seed),
          random_linear({1, streams * kHidden, rank}, format, false, seed + 1),
          random_linear({1, streams, streams * kHidden}, format, false, seed + 2)};
}

// The first stream's keys match its queries, and the next one's oppose them: the gate's square root
// would magnify any error near a match of zero.
NgramEmbedding ngrams_of(int streams, int row_size, const Format& format) {
  NgramEmbedding block;
  block.hash = {{0x2f3a9c51d7e3b, 0x1b7e151628aed, 0x3243f6a8885a3},
                {{2, 0, 101}, {2, 101, 103}, {3, 204, 107}, {3, 311, 109}},
                kScheduleVocab - 3};
  block.table = synthetic_matrix("table", {1, 420, row_size}, format, {1, 1});
  block.key = random_linear({1, streams * kHidden, 4 * row_size}, kQ8, true, 2);
  for (int row = 0; row < streams * kHidden; ++row) {
    block.key.bias[row] = row / kHidden % 2 == 0 ? 1 : -1;
  }
  block.value = random_linear({1, kHidden, 4 * row_size}, kQ4, false, 3);
  block.key_norm = stream_norm(streams, 3.0F / kHidden, 4);
  block.convolution_norm = stream_norm(streams, 1, 5);
  block.convolution = {4, random_values(streams * kHidden * 4, 0.5F, 6), {}, 3};
  return block;
}

Subject with_streams(const Conformance& target, int streams, int rank, const Format& format,
                     std::vector<Operation> operations) {
  std::vector<Block> blocks;
  for (Operation& operation : operations) {
    const std::uint64_t seed = 100 + 10 * blocks.size();
    const bool is_mixed = !std::holds_alternative<NgramEmbedding>(operation);
    const float gain = is_mixed ? 2.0F / static_cast<float>(streams) : 1;
    blocks.push_back({0, {{stream_norm(streams, gain, seed), std::move(operation)}}, 0.8F});
    if (is_mixed) {
      blocks.back().branches[0].mix = mix_of(streams, rank, format, seed + 1);
    }
  }
  const int products = 3 * static_cast<int>(blocks.size()) + 2;
  Subject subject = subject_of(target, std::to_string(streams) + " streams", blocks, products);
  ModelDescription& model = subject.model;
  std::vector<float> embedding = random_values(model.vocab_size * kHidden, 1, 1);
  std::ranges::transform(embedding, embedding.begin(), [](float value) { return value + 1; });
  model.embedding = embedding_table(embedding, kHidden);
  model.streams = streams;
  model.final_norm = stream_norm(streams, 1, 7);
  model.final_mix = mix_of(streams, rank, format, 8);
  model.final_mix->inject = {};
  return subject;
}

TEST_P(Conformance, SeveralStreams) {
  for (const auto& [streams, rank, format] :
       {std::tuple(4, 320, kQ4), {2, 64, kQ8}, {3, 40, kBf16}}) {
    const std::vector<Operation> operations{attention_with(64, 100, 1), experts_with(kQ4, kQ4, 20),
                                            mlp_with(1, kQ4, kQ4, 30)};
    check_schedule(*this, with_streams(*this, streams, rank, format, operations), steps());
  }
}

Subject with_ngrams(const Conformance& target, int streams, int row_size, const Format& format) {
  return with_streams(target, streams, 64, kQ8,
                      {mlp_with(1, kQ4, kQ4, 30), ngrams_of(streams, row_size, format)});
}

TEST_P(Conformance, NgramEmbeddings) {
  // The separator is the token that ends a step of sequence 0.
  Subject cut = with_ngrams(*this, 4, 160, Format::affine(4, 32));
  std::get<NgramEmbedding>(cut.model.blocks[1].branches[0].operation).hash.separator =
      random_tokens(65, kScheduleVocab - 1, 0).back();
  check_schedule(*this, cut, mixed());
  check_schedule(*this, with_ngrams(*this, 3, 48, kBf16), alone());
}

TEST_P(Conformance, RarerBlocksOverStagesAndOnTheHostGiveTheSameBits) {
  if (!on_gpu()) {
    GTEST_SKIP() << "only GPUs have stages";
  }
  ModelDescription model = routed_model(*this);
  const auto experts_of = [&](int layer) -> RoutedExperts& {
    return std::get<RoutedExperts>(feed_forward_branch(model, layer).operation);
  };
  const Operation plain = experts_of(2);
  set_activation(experts_of(0).experts, Curve::relu_squared, false);
  experts_of(1).router_norm = random_norm(kHidden, 1);
  experts_of(1).expert_scales = random_values(kRoutedExperts, 1, 2);
  experts_of(3).latent = Latent{random_linear({1, kHidden, kHidden}, kQ8, true, 3),
                                random_linear({1, kHidden, kHidden}, kQ4, true, 4)};
  check_stages(*this, model, offloading_steps(), {{{{0, 8}, 0}}, {{{0, 3}, 5}, {{3, 8}, 3}}});

  const std::vector<Operation> operations{attention_with(64, 100, 1), ngrams_of(4, 64, kQ8), plain,
                                          plain};
  check_stages(*this, with_streams(*this, 4, 64, kQ8, operations).model, offloading_steps(),
               {{{{0, 4}, 3}}, {{{0, 1}}, {{1, 2}}, {{2, 3}, 4}, {{3, 4}}}});
}

TEST_P(Conformance, NgramEmbeddingsRepeatAndAreRestored) {
  const Subject subject = with_ngrams(*this, 4, 32, Format::centred(8));
  check_repeats(*this, subject.model, mixed());
  check_snapshots(*this, subject.model);
  check_rewinds(*this, subject);
}

}  // namespace
}  // namespace moerun::conformance
