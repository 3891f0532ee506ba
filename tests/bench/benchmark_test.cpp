// Which steps a benchmark runs, and which of them it times.
#include "bench/benchmark.h"

#include <gtest/gtest.h>

#include <set>

#include "engine/fake_backend.h"
#include "model/load.h"

namespace moerun {
namespace {

using Steps = std::vector<std::vector<int>>;

constexpr const char* kCheckpoint = "tests/oracle/cases/gpt_oss-mlx";

TEST(Benchmark, TimesOnlyTheStepsInWhichAllStreamsDecode) {
  const ModelDescription model = load_checkpoint(kCheckpoint);
  const BenchTest test{.phase = Phase::decode, .tokens = 3, .depth = 10, .streams = 2};
  const Capacity capacity{.context = 13, .slots = 2, .pages = 2, .step_tokens = 8};
  FakeBackend backend(capacity);
  std::vector<KernelPolicy> arms(2, make_policy(DeviceKind::cuda, Tier::sm90, {}));
  arms[1].fused = false;
  const std::vector<BenchResult> results = run_bench_test(backend, model, capacity, test, arms);

  const Steps one_run{{8}, {2, 6}, {4}, {1, 1}, {1, 1}, {1, 1}};
  const int turns = results[0].runs + 1;
  ASSERT_GE(turns, 4);
  ASSERT_EQ(backend.steps.size(), 2 * turns * one_run.size());
  for (std::size_t step = 0; step < backend.steps.size(); ++step) {
    ASSERT_EQ(backend.steps[step], one_run[step % one_run.size()]);
  }
  for (int run = 0; run < 2 * turns; ++run) {
    EXPECT_EQ(backend.paths.at(run), results[run % 2].moe_path);
  }
  EXPECT_NE(results[0].moe_path, results[1].moe_path);
  EXPECT_EQ(results[0].experts_per_step, 2);  // The fake counts an expert for each token.
  // The arms get the same tokens, and each stream and each turn new ones.
  EXPECT_EQ(std::ssize(std::set(backend.prompts.begin(), backend.prompts.end())), 2 * turns);
}

TEST(Benchmark, FeedsTokensThatRepeatAsOftenAsAsked) {
  const ModelDescription model = load_checkpoint(kCheckpoint);
  const Capacity capacity{.context = 401, .slots = 1, .pages = 7, .step_tokens = 8};
  const std::vector<KernelPolicy> arms{make_policy(DeviceKind::cuda, Tier::sm90, {})};
  for (const double repeat : {0.0, 0.75, 1.0}) {
    FakeBackend backend(capacity);
    run_bench_test(backend, model, capacity, {.tokens = 400, .repeat = repeat}, arms);
    const std::vector<TokenId>& fed = backend.decoded;
    EXPECT_EQ(std::ranges::count(fed, kLastSampled), 0);
    double repeated = 0;
    for (std::size_t index = 1; index < fed.size(); ++index) {
      repeated += fed[index] == fed[index - 1] ? 1 : 0;
    }
    EXPECT_NEAR(repeated / static_cast<double>(fed.size()), repeat, 0.03);
  }
}

TEST(Benchmark, APrefillAtDepthLeavesTheDepthUntimed) {
  const ModelDescription model = load_checkpoint(kCheckpoint);
  const std::vector<BenchTest> tests{{.phase = Phase::prefill, .tokens = 7, .depth = 60}};
  Device device;
  device.free_bytes = std::int64_t{1} << 40;
  const Capacity capacity = plan_capacity(device, model, bench_demand(tests));
  EXPECT_EQ(capacity.context, 67);
  FakeBackend backend(capacity);
  const std::vector<KernelPolicy> arms{make_policy(DeviceKind::cuda, Tier::sm90, {})};
  EXPECT_EQ(run_bench_test(backend, model, capacity, tests[0], arms)[0].experts_per_step, 7);
}

}  // namespace
}  // namespace moerun
