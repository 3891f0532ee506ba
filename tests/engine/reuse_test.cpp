// Prefix reuse and log-probabilities, on the fake backend.
#include <gtest/gtest.h>

#include <cmath>
#include <tuple>

#include "backend/logprobs.h"
#include "rig.h"

namespace moerun {
namespace {

class Reuse : public testing::TestWithParam<std::tuple<DeviceKind, bool>> {
 protected:
  static constexpr Capacity kCapacity{.context = 640, .slots = 8, .pages = 20, .step_tokens = 50};

  DeviceKind device = std::get<0>(GetParam());
  bool recurrent = std::get<1>(GetParam());
  Rig rig{device, recurrent, kCapacity, 4};
  Engine& engine = rig.engine;
};

const auto kDevicesAndModels =
    testing::Combine(testing::Values(DeviceKind::cpu, DeviceKind::cuda), testing::Bool());

INSTANTIATE_TEST_SUITE_P(DevicesAndModels, Reuse, kDevicesAndModels);

TEST_P(Reuse, TheSamePromptAgainComputesOneToken) {
  for (const int length : {2, 64, 65, 150}) {
    EXPECT_EQ(rig.cached_of(counting(length, length)), 0);
    const std::int64_t before = engine.statistics().prefilled_tokens;
    EXPECT_EQ(rig.cached_of(counting(length, length)), length - 1);
    EXPECT_EQ(engine.statistics().prefilled_tokens, before + 1);
  }
  EXPECT_EQ(engine.statistics().reused_tokens, 1 + 63 + 64 + 149);
}

TEST_P(Reuse, ARequestThatMayNotReuseNeitherTakesNorLeaves) {
  reply_to(engine, request_for(counting(100), 1));
  EXPECT_EQ(engine.statistics().pages_cached, 0);
  EXPECT_EQ(rig.cached_of(counting(100)), 0);
  EXPECT_EQ(reply_to(engine, request_for(counting(100), 1)).cached, 0);
}

TEST_P(Reuse, ABranchStartsAtASnapshotOrAWholePage) {
  rig.cached_of(counting(150), {900, 77, -3});
  EXPECT_EQ(rig.cached_of(joined(counting(90), counting(30, 500))), 77);
  EXPECT_EQ(rig.cached_of(joined(counting(140), counting(30, 500))), recurrent ? 77 : 128);
  EXPECT_EQ(rig.cached_of(counting(160)), 150) << "the branch wrote over the first prompt";
}

TEST_P(Reuse, WithoutBoundariesTheThirdPromptStartsAtThePageWhereTheSecondBranched) {
  rig.cached_of(joined(counting(100), counting(20, 200)));
  EXPECT_EQ(rig.cached_of(joined(counting(100), counting(20, 300))), recurrent ? 0 : 64);
  EXPECT_EQ(rig.cached_of(joined(counting(100), counting(20, 400))), 64);
}

TEST_P(Reuse, TheNextTurnStartsAfterTheReply) {
  const Tokens reply = rig.backend.reply(counting(60), 10);
  reply_to(engine, reusing(request_for(counting(60), 99, {reply.back()})));
  // A GPU had already queued the stop token.
  EXPECT_EQ(rig.cached_of(joined(joined(counting(60), reply), {1, 2, 3})),
            device == DeviceKind::cuda ? 70 : 69);
}

TEST_P(Reuse, TheNextTurnMayWriteTheStopTokenOtherwise) {
  const Tokens reply = rig.backend.reply(counting(60), 10);
  reply_to(engine, reusing(request_for(counting(60), 99, {reply.back()})));
  const Tokens next = joined(joined(counting(60), {reply.begin(), reply.end() - 1}), {1, 2, 3});
  EXPECT_EQ(rig.cached_of(next), recurrent && device == DeviceKind::cuda ? 59 : 69);
}

TEST_P(Reuse, ACancelledPrefillIsKept) {
  const RequestId id = engine.add(reusing(request_for(counting(300), 5)));
  engine.advance();
  engine.cancel(id);
  EXPECT_TRUE(run_all(engine).empty());
  EXPECT_EQ(rig.cached_of(counting(300)), device == DeviceKind::cuda ? 100 : 50);
}

TEST_P(Reuse, RequestsThatArriveTogetherComputeTheirCommonPrefixOnce) {
  for (int index = 0; index < 4; ++index) {
    engine.add(reusing(request_for(joined(counting(400), counting(5, 500 + index)), 3), {400}));
  }
  for (const auto& [id, reply] : run_all(engine)) {
    EXPECT_EQ(reply.cached, id == 0 ? 0 : 400);
  }
  EXPECT_EQ(engine.statistics().prefilled_tokens, 400 + 4 * 5);
  EXPECT_EQ(engine.statistics().pages_cached, 6 + 4);
}

TEST_P(Reuse, ThePrefixThatWentUnusedLongestIsEvicted) {
  for (const int first : {0, 1, 0, 2}) {
    rig.cached_of(counting(500, first));
  }
  EXPECT_EQ(rig.cached_of(counting(500, 0)), 499);
  EXPECT_LT(rig.cached_of(counting(500, 1)), 300);
}

TEST_P(Reuse, AConversationThatOthersPushedOffTheCardResumesFromTheHost) {
  const Capacity capacity{.context = 640,
                          .slots = 2,
                          .pages = 10,
                          .step_tokens = 50,
                          .host_pages = 30,
                          .host_slots = 6};
  Rig small(device, recurrent, capacity, 1);
  small.cached_of(counting(600));
  small.cached_of(counting(600, 1));
  small.cached_of(counting(600, 2));
  EXPECT_EQ(small.cached_of(counting(610)), 600);
  EXPECT_EQ(small.backend.pages_from_host, 10);

  // The host is bounded too, and drops the oldest.
  for (const int first : {3, 4, 5}) {
    small.cached_of(counting(600, first));
  }
  EXPECT_EQ(small.engine.statistics().pages_on_host, 30);
  EXPECT_EQ(small.cached_of(counting(600, 4)), 599);
  EXPECT_EQ(small.cached_of(counting(600, 1)), 0);
}

TEST(Offload, WithExpertsOnTheHostCachedPrefixesLeaveThemMostOfThePool) {
  Capacity capacity{.context = 4000, .slots = 8, .pages = 300, .step_tokens = 4000};
  capacity.stages = {{{0, 1}, 4}};
  capacity.host_pages = 300;
  Rig offloaded(DeviceKind::cuda, false, capacity, 1);
  for (int first = 0; first < 8; ++first) {
    offloaded.cached_of(joined({first}, Tokens(1999, 7)));
  }
  EXPECT_LE(offloaded.engine.statistics().pages_cached, 128 + pages_for(2000));
  EXPECT_EQ(offloaded.cached_of(joined({0}, Tokens(1999, 7))), 1999);
}

TEST_P(Reuse, AHostCachesNoMoreThanItsRequestsCallFor) {
  Rig large(device, recurrent, {.context = 20000, .slots = 9, .pages = 2000, .step_tokens = 4096},
            1);
  for (int first = 0; first < 700; ++first) {
    reply_to(large.engine, reusing(request_for({first}, 1)));
  }
  EXPECT_EQ(large.engine.statistics().pages_cached, device == DeviceKind::cuda ? 700 : 512);
  for (const TokenId token : {1, 2, 3, 4}) {
    large.cached_of(Tokens(16000, token));
  }
  EXPECT_EQ(large.cached_of(Tokens(16000, 2)), 15999);
}

TEST_P(Reuse, TheSnapshotAfterTheUsersMessageOutlivesManyToolCalls) {
  for (int length = 50; length < 400; length += 20) {
    rig.cached_of(counting(length), {40, length - 5}, 3);
  }
  EXPECT_EQ(rig.cached_of(joined(counting(40), counting(9, 500))), 40);
}

TEST_P(Reuse, AScoredPromptIsComputedWholeAndStopsAtLogitsThatAreNotFinite) {
  const Tokens prompt = joined({7}, rig.backend.reply(Tokens{7}, 119));
  rig.cached_of(prompt);
  Request request = reusing(request_for(prompt, 1));
  request.top_logprobs = 1;
  request.prompt_logprobs = true;
  const Reply reply = reply_to(engine, request);
  EXPECT_EQ(reply.cached, 0);
  ASSERT_EQ(reply.prompt_logprobs.size(), 119U);
  for (std::size_t index = 0; index < 119; ++index) {
    const Logprobs& scored = reply.prompt_logprobs[index];
    EXPECT_FLOAT_EQ(scored.chosen, 1 - std::log(std::exp(1.0) + Rig::kVocabulary - 1));
    EXPECT_EQ(scored.top.at(0).token, prompt[index + 1]);
    EXPECT_EQ(scored.top.at(0).logprob, scored.chosen);
  }
  rig.backend.damaged_token = prompt[30];
  EXPECT_EQ(reply_to(engine, request).finish, Finish::not_finite);
}

class Damage : public Reuse {
 protected:
  Damage() { rig.backend.damaged_token = kDamaged; }

  static constexpr TokenId kDamaged = 900;

  // Its third step has the damaged token, and spoils the 30 good ones before it.
  const Request bad =
      reusing(request_for(joined(joined(counting(130), {kDamaged}), counting(70)), 3));
};

INSTANTIATE_TEST_SUITE_P(DevicesAndModels, Damage, kDevicesAndModels);

TEST_P(Damage, ABadRequestLeavesNothingInTheCacheAndTakesNothingOut) {
  rig.cached_of(counting(80), {70});
  const int cached_pages = engine.statistics().pages_cached;
  const Reply reply = reply_to(engine, bad);
  EXPECT_EQ(reply.cached, 80);
  EXPECT_EQ(reply.tokens, Tokens{kNotFinite});
  EXPECT_EQ(reply.finish, Finish::not_finite);
  EXPECT_EQ(engine.statistics().pages_cached, cached_pages);
  EXPECT_EQ(rig.cached_of(counting(129)), 80);
  EXPECT_EQ(rig.cached_of(joined(counting(70), {1, 2})), 70);
}

TEST_P(Damage, ARequestThatTookSpoiledPagesIsComputedAgain) {
  const RequestId id = engine.add(bad);
  while (engine.statistics().prefilled_tokens < 150) {
    engine.advance();
  }
  engine.cancel(id);
  const Tokens good = joined(counting(128), {1, 2});
  EXPECT_EQ(rig.cached_of(good, {}, 3), recurrent ? 0 : 128);
  const std::int64_t before = engine.statistics().prefilled_tokens;
  const int cached = rig.cached_of(good, {}, 3);
  EXPECT_EQ(engine.statistics().prefilled_tokens - before, 130 - cached) << "they were still there";
}

TEST_P(Damage, AConversationThatRunsMeanwhileKeepsItsPrefix) {
  const RequestId id = engine.add(reusing(request_for(counting(100, 300), 30), {90}));
  Replies replies;
  while (replies[id].tokens.empty()) {
    advance(engine, replies);
  }
  engine.add(bad);
  EXPECT_EQ(run_all(engine, replies)[id].tokens, rig.backend.reply(counting(100, 300), 30));
  EXPECT_EQ(rig.cached_of(joined(counting(90, 300), {1, 2})), 90);
}

TEST_P(Damage, ARequestThatAwaitsAnothersPrefixStartsWhenThatWillNotBeCached) {
  engine.add(reusing(request_for({1, kDamaged}, 1)));
  const RequestId leader = engine.add(reusing(request_for(joined(counting(400), {1}), 40)));
  const RequestId follower = engine.add(reusing(request_for(joined(counting(400), {2}), 1)));
  Replies replies;
  while (replies[follower].tokens.empty()) {
    advance(engine, replies);
  }
  EXPECT_EQ(replies[leader].finish, Finish::no);
}

TEST(Logprobs, AreTheLogSoftmaxWithTheLikeliestFirst) {
  const float shift = 100;  // Its exponential overflows a float.
  const std::vector logits{shift, shift + std::log(3.F), shift, shift + std::log(5.F)};
  const Logprobs scored = logprobs_of(logits, 2, 3).value_or(Logprobs{});
  EXPECT_NEAR(scored.chosen, std::log(0.1), 1e-5);
  ASSERT_EQ(scored.top.size(), 3U);
  EXPECT_EQ((Tokens{scored.top[0].token, scored.top[1].token, scored.top[2].token}),
            (Tokens{3, 1, 0}));
  EXPECT_NEAR(scored.top[0].logprob, std::log(0.5), 1e-5);
  EXPECT_EQ(logprobs_of(logits, 0, 20).value_or(Logprobs{}).top.size(), 4U);
  EXPECT_FALSE(logprobs_of(std::vector{1.F, INFINITY}, 0, 1));
}

}  // namespace
}  // namespace moerun
