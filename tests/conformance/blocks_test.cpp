// Lists of blocks: their branches and norms, and their split over stages.
#include <cmath>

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

}  // namespace
}  // namespace moerun::conformance
