// The engine behind every front end, on a backend that fails.
#include "runner/shared_engine.h"

#include <gmock/gmock.h>

#include "fake_backend.h"
#include "requests.h"

namespace moerun {
namespace {

Events poll(RunningRequest& request) {
  request.step();
  return request.take().events;
}

TEST(SharedEngine, EveryRequestIsToldOfADeviceThatFailedAndNoStepFollows) {
  const Capacity capacity{.context = 64, .slots = 3, .pages = 3, .step_tokens = 16};
  auto owned = std::make_unique<FakeBackend>(capacity);
  FakeBackend& backend = *owned;
  auto engine = std::make_unique<Engine>(backend, DeviceKind::cuda, capacity, FakeBackend::model());
  const auto shared =
      std::make_shared<SharedEngine>(LoadedEngine{std::move(owned), std::move(engine)});
  const auto is_told = testing::ThrowsMessage<Error>(testing::StrEq(FakeBackend::kFault));

  RunningRequest first(shared, {request_for(counting(4), 30)});
  RunningRequest second(shared, {request_for(counting(5), 30)});
  EXPECT_EQ(poll(first).tokens.size(), 1U);
  backend.steps_before_fault = static_cast<int>(backend.steps.size());
  EXPECT_THAT([&] { poll(first); }, is_told);

  backend.steps_before_fault = -1;
  EXPECT_EQ(poll(second).tokens.at(0).token, backend.reply(counting(5), 1)[0]);
  EXPECT_THAT([&] { poll(second); }, is_told);
  RunningRequest later(shared, {request_for(counting(6), 30)});
  EXPECT_THAT([&] { poll(later); }, is_told);
  EXPECT_EQ(backend.steps.size(), 2U);
}

}  // namespace
}  // namespace moerun
