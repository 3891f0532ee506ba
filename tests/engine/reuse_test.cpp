// Prefix reuse, log-probabilities and the accounts of pages and slots, on the fake backend.
#include <gtest/gtest.h>

#include <cmath>
#include <tuple>

#include "engine/logprobs.h"
#include "fake_backend.h"
#include "requests.h"

namespace moerun {
namespace {

constexpr int kVocabulary = 1000;

// A fake backend with its engine.
struct Rig {
  Rig(DeviceKind device, bool recurrent, const Capacity& capacity, int parallel)
      : model(FakeBackend::model(kVocabulary, recurrent ? Mixer(DeltaRule{}) : Attention{})),
        backend(capacity, model),
        engine(backend, device, capacity, model, parallel) {}

  // Checks the reply, and returns how much of the prompt was cached.
  int cached_of(const Tokens& prompt, std::vector<int> snapshots = {}, int max_tokens = 1) {
    const Reply reply =
        reply_to(engine, reusing(request_for(prompt, max_tokens), std::move(snapshots)));
    EXPECT_EQ(reply.tokens, backend.reply(prompt, max_tokens));
    return reply.cached.value_or(-1);
  }

  ModelDescription model;
  FakeBackend backend;
  Engine engine;
};

class Reuse : public testing::TestWithParam<std::tuple<DeviceKind, bool>> {
 protected:
  static constexpr Capacity kCapacity{.context = 640, .slots = 8, .pages = 20, .step_tokens = 50};

  DeviceKind device = std::get<0>(GetParam());
  bool recurrent = std::get<1>(GetParam());
  Rig rig{device, recurrent, kCapacity, 4};
  Engine& engine = rig.engine;
};

INSTANTIATE_TEST_SUITE_P(DevicesAndModels, Reuse,
                         testing::Combine(testing::Values(DeviceKind::cpu, DeviceKind::cuda),
                                          testing::Bool()));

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

TEST_P(Reuse, ABranchStartsExactlyAtItsSnapshotOrItsFirstNewToken) {
  rig.cached_of(counting(150), {900, 77, -3});
  EXPECT_EQ(rig.cached_of(joined(counting(90), counting(30, 500))), recurrent ? 77 : 90);
  EXPECT_EQ(rig.cached_of(counting(160)), 150) << "the branch wrote over the first prompt";
}

TEST_P(Reuse, WithoutBoundariesTheThirdPromptStartsWhereTheSecondBranched) {
  rig.cached_of(joined(counting(100), counting(20, 200)));
  EXPECT_EQ(rig.cached_of(joined(counting(100), counting(20, 300))), recurrent ? 0 : 100);
  EXPECT_EQ(rig.cached_of(joined(counting(100), counting(20, 400))), 100);
}

TEST_P(Reuse, TheNextTurnStartsAfterTheReply) {
  const Tokens reply = rig.backend.reply(counting(60), 10);
  reply_to(engine, reusing(request_for(counting(60), 99, {reply.back()})));
  // A GPU had already queued the stop token.
  EXPECT_EQ(rig.cached_of(joined(joined(counting(60), reply), {1, 2, 3})),
            device == DeviceKind::cuda ? 70 : 69);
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
    engine.add(reusing(request_for(joined(counting(400), counting(5, 500 + index)), 3)));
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
    EXPECT_FLOAT_EQ(scored.chosen, 1 - std::log(std::exp(1.0) + kVocabulary - 1));
    EXPECT_EQ(scored.top.at(0).token, prompt[index + 1]);
    EXPECT_EQ(scored.top.at(0).logprob, scored.chosen);
  }
  rig.backend.not_finite_at = 30;
  EXPECT_EQ(reply_to(engine, request).finish, Finish::not_finite);
}

// Random requests, mostly cut from earlier ones, and random cancellations.
class Crowd {
 public:
  Crowd(Rig& rig, const Capacity& capacity, int parallel, std::uint64_t seed)
      : rig_(rig), capacity_(capacity), parallel_(parallel), seed_(seed) {}

  void act() {
    const RequestId id = add_request();
    for (int step = below(25); step > 0; --step) {
      advance(rig_.engine, replies_);
      const EngineStatistics now = rig_.engine.statistics();
      ASSERT_LE(now.running, parallel_);
      ASSERT_TRUE(now.pages_cached >= 0 && now.pages_used + now.pages_cached <= capacity_.pages);
    }
    if (const RequestId victim = id - below(3); victim >= 0 && below(4) == 0) {
      rig_.engine.cancel(victim);
      expected_[victim].resize(replies_[victim].tokens.size());
    }
  }

  void finish() {
    replies_ = run_all(rig_.engine, replies_);
    for (const auto& [id, tokens] : expected_) {
      ASSERT_EQ(replies_[id].tokens, tokens) << "request " << id;
      if (scored_.contains(id) && !tokens.empty()) {
        ASSERT_EQ(replies_[id].prompt_logprobs.size(), scored_[id]) << "request " << id;
      }
    }
  }

 private:
  int below(int limit) { return static_cast<int>(random_bits(seed_, draws_++) % limit); }

  RequestId add_request() {
    Tokens prompt = texts_[texts_.size() - 1 - below(std::min<int>(std::ssize(texts_), 4))];
    prompt.resize(std::min<int>(std::ssize(prompt), below(260)));
    prompt = joined(prompt, counting(1 + below(30), below(3)));
    const int length = static_cast<int>(prompt.size());
    Tokens reply = rig_.backend.reply(prompt, std::min(1 + below(150), capacity_.context - length));
    Request request = request_for(prompt, static_cast<int>(reply.size()));
    if (below(2) == 0) {
      request = request_for(prompt, 999, {reply.back()});
      reply.erase(std::ranges::find(reply, reply.back()) + 1, reply.end());
    }
    request.reuse_prefix = below(5) > 0;
    for (int count = below(3); count > 0; --count) {
      request.snapshot_positions.push_back(below(length + 1));
    }
    if (below(12) == 0) {
      request.top_logprobs = 0;
      request.prompt_logprobs = below(2) == 0;
    }
    const RequestId id = rig_.engine.add(request);
    scored_[id] = request.prompt_logprobs ? length - 1 : 0;
    expected_[id] = reply;
    texts_.push_back(joined(prompt, reply));
    return id;
  }

  Rig& rig_;
  Capacity capacity_;
  int parallel_;
  std::uint64_t seed_;
  std::uint64_t draws_ = 0;
  std::vector<Tokens> texts_{{}};
  std::map<RequestId, Tokens> expected_;
  std::map<RequestId, std::size_t> scored_;  // The prompt's log-probabilities that are due.
  Replies replies_;
};

// Requests that need every slot, and then every page, all run at once.
void expect_nothing_lost(Rig& rig, const Capacity& capacity, int parallel) {
  const EngineStatistics idle = rig.engine.statistics();
  EXPECT_EQ(idle.running + idle.waiting + idle.pages_used, 0);
  for (int index = 0; index < parallel; ++index) {
    const int pages = (capacity.pages + index) / parallel;
    rig.engine.add(request_for(counting(pages * kPageTokens), 1));
  }
  EXPECT_EQ(std::ssize(rig.engine.advance().started), parallel);
  EXPECT_EQ(rig.engine.statistics().pages_cached, 0);
}

TEST_P(Reuse, ACrowdInTightMemoryGetsTheRepliesItWouldAloneAndLosesNoPageOrSlot) {
  EngineStatistics totals;
  for (int seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    const int parallel = 3 + seed % 3;
    const Capacity capacity{320, parallel + seed % 4, 5 + seed * 5 % 11, 10 + 9 * seed};
    Rig tight(device, recurrent, capacity, parallel);
    Crowd crowd(tight, capacity, parallel, seed);
    for (int round = 0; round < 40; ++round) {
      crowd.act();
    }
    ASSERT_NO_FATAL_FAILURE(crowd.finish());
    totals.preemptions += tight.engine.statistics().preemptions;
    totals.reused_tokens += tight.engine.statistics().reused_tokens;
    expect_nothing_lost(tight, capacity, parallel);
  }
  EXPECT_GT(totals.preemptions, 20);
  EXPECT_GT(totals.reused_tokens, 1000);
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
