// Lists of blocks: their branches and norms, and their split over stages.
#include <cmath>
#include <cstdlib>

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
Subject subject_of(const Conformance& target, const char* label, std::vector<Block> blocks,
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
                          RouterRule::softmax_of_all, 3, mlp_with(kRoutedExperts, kQ4, up, seed + 1)};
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
  schedule.insert(schedule.end(), {{{0, 1}, {1, 1}}, {{0, 1}, {1, 3}}, {{1, 129}, {0, 1}}, {{1, 1}}});
  return schedule;
}

void check_stages(const Conformance& target, const ModelDescription& model, const Schedule& schedule,
                  const std::vector<std::vector<StagePlan>>& placements) {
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

}  // namespace
}  // namespace moerun::conformance
