// Times the engine on random tokens.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "engine/capacity.h"

namespace moerun {

enum class Phase : std::uint8_t { prefill, decode };

struct BenchTest {
  Phase phase = Phase::decode;
  int tokens = 0;  // Timed, in each stream.
  int depth = 0;   // Positions in each stream's cache when the clock starts.
  int streams = 1;
  SamplingRule sampling{};
};

struct BenchResult {
  double tokens_per_s = 0;  // Over all streams; the median of the runs.
  double spread = 0;        // The fastest run's rate less the slowest's, as a share of the median.
  int runs = 0;
  double experts_per_step = 0;
  std::int64_t bytes_per_token = 0;  // Of weights, keys and values.
  std::int64_t peak_memory_bytes = 0;
  MoePath moe_path = MoePath::none;
};

// What the largest of the tests needs. They all have as many streams.
Demand bench_demand(std::span<const BenchTest> tests);

// One result for each arm. After a warm-up the arms take turns, each turn on new tokens.
std::vector<BenchResult> run_bench_test(Backend& backend, const ModelDescription& model,
                                        const Capacity& capacity, const BenchTest& test,
                                        std::span<const KernelPolicy> arms);

}  // namespace moerun
