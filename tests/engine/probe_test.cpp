// What a client can learn of another's prompt from the prefix cache, on the fake backend.
#include <gtest/gtest.h>

#include <set>
#include <tuple>

#include "rig.h"

namespace moerun {
namespace {

constexpr int kSystem = 20;
constexpr int kSecretStart = 150;
constexpr int kMessageEnd = 156;
constexpr int kLength = 160;

// All that the engine does for a guess, and so all that its counts and times can show.
using Observation = std::pair<std::vector<int>, std::vector<std::vector<int>>>;

// What the victim's request has done when the guess arrives.
enum class Victim : std::uint8_t { answered, arrives_too, prefilling, cancelled };

class Probe : public testing::TestWithParam<std::tuple<DeviceKind, bool>> {
 protected:
  static Request victim() {
    Request request = reusing(request_for(counting(kLength), 3), {kSystem, kMessageEnd});
    request.message_ends = {kSystem, kMessageEnd};
    return request;
  }

  // Its first `right` tokens are the victim's. It names every position as an end of its own.
  static Request guess(int right, int length) {
    const Tokens prompt = joined(counting(right), counting(length - right, 500));
    Request request = reusing(request_for(prompt, 1));
    request.message_ends = counting(length);
    return request;
  }

  static Rig make_rig(int step_tokens = 50) {
    const auto [device, recurrent] = GetParam();
    return {device, recurrent, {640, 12, 30, step_tokens}, 4};
  }

  // The second request shows what the first has left in the cache.
  static Observation observe(Victim state, const Request& first, const Request& second) {
    Rig rig = make_rig(state == Victim::cancelled ? kSecretStart - kSystem + 2 : 50);
    Replies replies;
    const RequestId id = rig.engine.add(victim());
    while ((state == Victim::answered && rig.engine.busy()) ||
           (state == Victim::prefilling && rig.backend.steps.size() < 2) ||
           (state == Victim::cancelled && rig.backend.steps.size() < 2)) {
      advance(rig.engine, replies);
    }
    if (state == Victim::cancelled) {
      rig.engine.cancel(id);
    }
    const RequestId guessed = rig.engine.add(first);
    const int cached = run_all(rig.engine, replies)[guessed].cached.value_or(-1);
    const int cached_next = reply_to(rig.engine, second).cached.value_or(-1);
    return {{cached, cached_next}, rig.backend.steps};
  }
};

INSTANTIATE_TEST_SUITE_P(DevicesAndModels, Probe,
                         testing::Combine(testing::Values(DeviceKind::cpu, DeviceKind::cuda),
                                          testing::Bool()));

TEST_P(Probe, OneMoreRightTokenChangesNoCountAndNoStep) {
  for (const Victim state :
       {Victim::answered, Victim::arrives_too, Victim::prefilling, Victim::cancelled}) {
    for (const int length : {kMessageEnd - 1, kLength, kLength + 40}) {
      std::set<Observation> seen;
      for (int right = kSecretStart - 10; right < kMessageEnd; ++right) {
        seen.insert(observe(state, guess(right, length), guess(130, length)));
      }
      EXPECT_EQ(seen.size(), 1U) << static_cast<int>(state) << ", " << length;
    }
  }
}

TEST_P(Probe, TheLastTokenOfAPromptCannotBeGuessedApartFromTheOthers) {
  for (const Victim state : {Victim::answered, Victim::arrives_too}) {
    EXPECT_EQ(observe(state, guess(kLength - 1, kLength), guess(1, 2)),
              observe(state, guess(kLength - 2, kLength), guess(1, 2)));
  }
}

TEST_P(Probe, AWholeMessageIsReused) {
  const auto cached = [](int right) {
    return observe(Victim::answered, guess(right, 200), guess(1, 2)).first.front();
  };
  EXPECT_EQ(cached(kSystem - 1), 0);
  EXPECT_EQ(cached(kSystem + 9), kSystem);
  EXPECT_EQ(cached(kMessageEnd - 1), std::get<1>(GetParam()) ? kSystem : 2 * kPageTokens);
  EXPECT_EQ(cached(kMessageEnd + 1), kMessageEnd);
}

TEST_P(Probe, AnotherScopeCannotConfirmEvenTheWholePrompt) {
  Request same = victim();
  Request other = victim();
  std::ranges::reverse(other.prompt);
  same.cache_scope = other.cache_scope = "another";
  for (const Victim state : {Victim::answered, Victim::arrives_too, Victim::prefilling}) {
    const Observation seen = observe(state, same, same);
    EXPECT_EQ(seen.first, (std::vector{0, kLength - 1}));
    EXPECT_EQ(seen, observe(state, other, other));
  }
}

}  // namespace
}  // namespace moerun
