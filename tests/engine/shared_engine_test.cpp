// The engine behind `generate`, `chat` and the library, on a backend that fails.
#include "runner/shared_engine.h"

#include <gmock/gmock.h>

#include "fake_backend.h"
#include "requests.h"

namespace moerun {
namespace {

TEST(SharedEngine, EveryRequestIsToldOfADeviceThatFailedAndNoStepFollows) {
  const Capacity capacity{.context = 64, .slots = 3, .pages = 3, .step_tokens = 16};
  auto owned = std::make_unique<FakeBackend>(capacity);
  FakeBackend& backend = *owned;
  auto engine = std::make_unique<Engine>(backend, DeviceKind::cuda, capacity, FakeBackend::model());
  const auto shared =
      std::make_shared<SharedEngine>(LoadedEngine{std::move(owned), std::move(engine)});
  const auto is_told = testing::ThrowsMessage<Error>(testing::StrEq(FakeBackend::kFault));

  RunningRequest first(shared, request_for(counting(4), 30));
  RunningRequest second(shared, request_for(counting(5), 30));
  EXPECT_EQ(first.poll().tokens.size(), 1U);
  backend.steps_before_fault = static_cast<int>(backend.steps.size());
  EXPECT_THAT([&] { first.poll(); }, is_told);

  backend.steps_before_fault = -1;
  EXPECT_EQ(second.poll().tokens.at(0).token, backend.reply(counting(5), 1)[0]);
  EXPECT_THAT([&] { second.poll(); }, is_told);
  RunningRequest later(shared, request_for(counting(6), 30));
  EXPECT_THAT([&] { later.poll(); }, is_told);
  EXPECT_EQ(backend.steps.size(), 2U);
}

}  // namespace
}  // namespace moerun
