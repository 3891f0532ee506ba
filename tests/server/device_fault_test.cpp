// The server on a backend that fails in the middle of its replies.
#include <gmock/gmock.h>

#include <future>

#include "client.h"
#include "engine/fake_backend.h"
#include "server/server.h"

namespace moerun::server {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

constexpr Capacity kCapacity{.context = 64, .slots = 2, .pages = 2, .step_tokens = 16};

ServedModel load() {
  ModelOptions options;
  options.synthetic = "configs/smollm2-135m-instruct.json";
  options.device = "reference";
  Runner runner(options, {}, {});
  const ModelDescription model = FakeBackend::model(256);
  auto backend = std::make_unique<FakeBackend>(kCapacity, model);
  backend->steps_before_fault = 5;
  auto engine = std::make_unique<Engine>(*backend, DeviceKind::cuda, kCapacity, model);
  runner.run_on({std::move(backend), std::move(engine)}, kCapacity, serving_demand(2));
  return {std::move(runner), {}};
}

TEST(DeviceFault, AnOpenRequestAndThenTheCallerAreToldTheCause) {
  for (const bool streams : {false, true}) {
    Server server({.host = "127.0.0.1"});
    std::promise<void> ready;
    std::future<void> run = std::async(std::launch::async, [&] {
      server.run(load, [&](const ServedModel& /*model*/) { ready.set_value(); });
    });
    ASSERT_EQ(ready.get_future().wait_for(kPatience), std::future_status::ready);

    const Client client(std::stoi(server.url().substr(server.url().rfind(':') + 1)));
    client.send(post("/v1/completions",
                     streams ? R"({"prompt": "a", "stream": true})" : R"({"prompt": "a"})"));
    EXPECT_THAT(client.read("server_error"),
                AllOf(StartsWith(streams ? "HTTP/1.1 200" : "HTTP/1.1 503"),
                      HasSubstr(streams ? R"(data: {"error")" : R"({"error")"),
                      HasSubstr(FakeBackend::kFault)));
    EXPECT_THROW(run.get(), Error);
  }
}

}  // namespace
}  // namespace moerun::server
