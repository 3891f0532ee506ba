// The drafters, and how many drafts a step gets.
#include <gtest/gtest.h>

#include <algorithm>

#include "backend/device.h"
#include "engine/capacity.h"
#include "model/load.h"
#include "rig.h"

namespace moerun {
namespace {

constexpr Capacity kCapacity{.context = 1024, .slots = 32, .pages = 200, .step_tokens = 256};

DraftCosts costs_of(const std::string& config, std::int64_t card_bytes = 80'000'000'000) {
  const ModelDescription model =
      load_synthetic("configs/" + config + ".json", 0, std::nullopt, 0, WithDraftHead::if_any);
  const Device card = imagined_device(card_bytes);
  return draft_costs(card.kind, plan_capacity(card, model, {.positions = {4096}}), model);
}

Rig rig_with(DraftMode mode, bool has_head) {
  static const DraftCosts kCosts = costs_of("qwen3.5-35b-a3b");
  return {DeviceKind::cuda, true, kCapacity, kCapacity.slots, {mode, has_head, kCosts}};
}

int drafts_for(const DraftCosts& costs, double chance, int position = 0) {
  DraftOffer offer{position};
  offer.head.fill(chance);
  return choose_drafts(DraftMode::automatic, costs, {&offer, 1}, kMaxStepDrafts).front().drafts;
}

Tokens ngram_drafts(const Tokens& tokens, int count) {
  NgramDrafter drafter(static_cast<int>(tokens.size()));
  drafter.follow(tokens);
  return drafter.chance(0) > 0 ? drafter.draft(tokens, count) : Tokens{};
}

TEST(NgramDrafter, TakesTheLongestMatchAndThenTheLatest) {
  EXPECT_EQ(ngram_drafts({0, 1, 2, 3, 7, 9, 1, 2, 3, 8, 0, 1, 2, 3}, 2), (Tokens{7, 9}));
  EXPECT_EQ(ngram_drafts({0, 1, 2, 3, 7, 9, 1, 2, 3, 8, 5, 1, 2, 3}, 2), (Tokens{8, 5}));
  EXPECT_EQ(ngram_drafts({4, 5, 4, 5, 4}, 5), (Tokens{5, 4, 5, 4, 5}));
  EXPECT_EQ(ngram_drafts({1, 2, 3, 7, 2, 3}, 1), Tokens{});
  EXPECT_EQ(ngram_drafts({1, 1, 1}, 1), Tokens{});
}

TEST(NgramDrafter, FindsTheStartOfAPromptFromALongReply) {
  Tokens tokens = counting(20);
  NgramDrafter drafter(20);
  for (const TokenId token : joined(counting(5000, 100), {0, 1, 2})) {
    tokens.push_back(token);
    drafter.follow(tokens);
  }
  EXPECT_EQ(drafter.draft(tokens, 3), (Tokens{3, 4, 5}));
}

TEST(NgramDrafter, LearnsFromTheReplyAlone) {
  Tokens misleading;
  for (TokenId token = 10; token < 50; ++token) {
    misleading = joined(misleading, {token, 1, 2, 3});
  }
  const auto chance_after = [&](int prompt_length) {
    NgramDrafter drafter(prompt_length);
    drafter.follow(misleading);
    return drafter.chance(0);
  };
  EXPECT_LT(chance_after(1), 0.05);
  EXPECT_GT(chance_after(static_cast<int>(misleading.size())), 0.25);
}

TEST(DraftChoice, FollowsAcceptanceAndCost) {
  const DraftCosts costs = costs_of("qwen3.5-35b-a3b");
  EXPECT_EQ(drafts_for(costs, 0.3), 0);
  EXPECT_GT(drafts_for(costs, 0.8), 1);
  EXPECT_EQ(drafts_for(costs, 0.99), kMaxDrafts);
  EXPECT_LT(drafts_for(costs_of("qwen3.5-35b-a3b", 10'000'000'000), 0.8), drafts_for(costs, 0.8));
  EXPECT_GT(drafts_for(costs_of("qwen3.5-27b"), 0.8), drafts_for(costs, 0.8));
}

TEST(DraftChoice, ManyStreamsDraftOnlyIfTheyShareTheWeights) {
  const auto drafts_of = [](const std::string& config, int streams) {
    DraftOffer offer;
    offer.head.fill(0.8);
    const std::vector offers(streams, offer);
    return choose_drafts(DraftMode::automatic, costs_of(config), offers, kMaxStepDrafts)[0].drafts;
  };
  EXPECT_GT(drafts_of("qwen3.5-35b-a3b", 2), 0);
  EXPECT_EQ(drafts_of("qwen3.5-35b-a3b", 8), 0);
  EXPECT_GT(drafts_of("qwen3.5-27b", 8), 0);
}

TEST(DraftChoice, CountsTheAttentionOfEachRowOnACpu) {
  const ModelDescription model =
      load_synthetic("configs/qwen3.5-35b-a3b.json", 0, std::nullopt, 0, WithDraftHead::if_any);
  const DraftCosts costs = draft_costs(DeviceKind::cpu, kCapacity, model);
  EXPECT_GT(drafts_for(costs, 0.7), 0);
  EXPECT_EQ(drafts_for(costs, 0.7, 100'000), 0);
  EXPECT_GT(drafts_for(costs, 0.95, 100'000), 0);
}

// Two cores take a third of a step for each further row, though it reads no further weight.
TEST(DraftChoice, CountsTheArithmeticOfADenseModelOnACpu) {
  const ModelDescription model =
      load_synthetic("configs/qwen3.5-27b.json", 0, std::nullopt, 0, WithDraftHead::if_any);
  const DraftCosts costs = draft_costs(DeviceKind::cpu, kCapacity, model);
  EXPECT_EQ(drafts_for(costs, 0.35), 0);
  EXPECT_GT(drafts_for(costs, 0.7), 0);
}

TEST(DraftChoice, TakesTheBetterDrafterAndANamedOneAlways) {
  const DraftCosts costs = costs_of("qwen3.5-35b-a3b");
  const auto choice = [&](DraftMode mode, double ngram, double head) {
    DraftOffer offer;
    offer.ngram.fill(ngram);
    offer.head.fill(head);
    return choose_drafts(mode, costs, {&offer, 1}, kMaxStepDrafts).front();
  };
  EXPECT_TRUE(choice(DraftMode::automatic, 0.5, 0.9).uses_head);
  EXPECT_FALSE(choice(DraftMode::automatic, 0.9, 0.9).uses_head);
  EXPECT_EQ(choice(DraftMode::mtp, 0, 0.01), (DraftChoice{1, true}));
  EXPECT_EQ(choice(DraftMode::ngram, 0.01, 0), (DraftChoice{1, false}));
  EXPECT_EQ(choice(DraftMode::ngram, 0, 0).drafts, 0);
}

TEST(Drafts, ACopyOfThePromptTakesFewSteps) {
  Rig rig = rig_with(DraftMode::automatic, false);
  Tokens copy = counting(400);
  copy[200] = 900;
  EXPECT_EQ(reply_to(rig.engine, dictated(request_for(counting(400), 400), copy)).tokens, copy);
  EXPECT_LT(rig.engine.steps(), 75);
}

TEST(Drafts, AHeadThatIsNeverRightIsSeldomAsked) {
  Rig rig = rig_with(DraftMode::automatic, true);
  rig.backend.right_drafts = 0;
  EXPECT_EQ(reply_to(rig.engine, request_for({1}, 900)).tokens, rig.backend.reply(Tokens{1}, 900));
  EXPECT_GT(rig.backend.proposals, 2);
  EXPECT_LT(rig.backend.proposals, 8);
  EXPECT_GT(rig.backend.steps_queued_ahead, 880);
}

TEST(Drafts, OneWrongDraftDoesNotRestAHead) {
  Drafter drafter(1, std::nullopt);
  drafter.note_head(3, 0);
  const double chance = drafter.offer(Tokens{1}, {.head = true}, kMaxDrafts).head[0];
  EXPECT_GT(drafts_for(costs_of("qwen3.5-35b-a3b"), chance), 0);
}

TEST(Drafts, ManyStreamsGetNone) {
  Rig rig = rig_with(DraftMode::automatic, true);
  rig.backend.right_drafts = 1;
  rig.engine.add_choices(std::vector(32, request_for({1}, 40)));
  run_all(rig.engine);
  EXPECT_EQ(rig.engine.statistics().drafts, 0);
}

TEST(Drafts, AreCountedAndEndAtTheLimit) {
  Rig rig = rig_with(DraftMode::mtp, true);
  rig.backend.right_drafts = 1;
  const Reply reply = reply_to(rig.engine, request_for({1}, 100));
  EXPECT_EQ(reply.tokens, rig.backend.reply(Tokens{1}, 100));
  EXPECT_EQ(reply.finish, Finish::max_tokens);
  const EngineStatistics counts = rig.engine.statistics();
  EXPECT_EQ(counts.kept_drafts, counts.drafts);
  EXPECT_EQ(counts.kept_drafts + rig.engine.steps(), 100);
}

TEST(Drafts, ADamagedHeadHarmsNoReply) {
  Rig rig = rig_with(DraftMode::mtp, true);
  rig.backend.is_head_damaged = true;
  EXPECT_EQ(reply_to(rig.engine, request_for({1}, 20)).tokens, rig.backend.reply(Tokens{1}, 20));
  EXPECT_EQ(rig.engine.statistics().drafts, 0);
}

TEST(Drafts, SimulatedAcceptanceKeepsThatShare) {
  for (const bool has_head : {false, true}) {
    Rig rig = rig_with(has_head ? DraftMode::mtp : DraftMode::ngram, has_head);
    Request request = request_for({1}, 1000);
    request.simulated_acceptance = 0.8;
    int tried = 0;
    rig.engine.add(request);
    while (rig.engine.busy()) {
      for (const TokenEvent& event : rig.engine.advance().tokens) {
        tried += std::min(event.kept_drafts + 1, event.drafts);
      }
    }
    EXPECT_NEAR(static_cast<double>(rig.engine.statistics().kept_drafts) / tried, 0.8, 0.05);
  }
}

}  // namespace
}  // namespace moerun
