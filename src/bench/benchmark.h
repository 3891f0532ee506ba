// Times the engine on random tokens.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "bench/measurement.h"
#include "engine/capacity.h"
#include "engine/draft_mode.h"

namespace moerun {

enum class Phase : std::uint8_t { prefill, decode };

struct BenchTest {
  Phase phase = Phase::decode;
  int tokens = 0;  // Timed, in each stream.
  int depth = 0;   // Positions in each stream's cache when the clock starts.
  int streams = 1;
  SamplingRule sampling{};
  // If set, decoding feeds random tokens and not those that it draws. Each equals the one before it
  // with this probability.
  std::optional<double> repeat{};
  DraftMode draft = DraftMode::off;
  std::optional<double> accept{};  // As Request::simulated_acceptance.
};

struct BenchResult {
  Measurement tokens_per_s;  // Over all streams.
  int runs = 0;
  double experts_per_step = 0;
  double tokens_per_round = 0;       // That a stream gains in a step.
  double drafts_per_round = 0;       // That a step checks for a stream.
  std::int64_t bytes_per_token = 0;  // Of weights, keys, values and recurrent state.
  std::int64_t peak_memory_bytes = 0;
  MoePath moe_path = MoePath::none;

  // With experts in host memory: the share of those that a step needed which were on the card.
  std::optional<double> expert_hit_rate;
  double link_bytes_per_s = 0;
};

// What the largest of the tests needs. They all have as many streams.
Demand bench_demand(std::span<const BenchTest> tests);

// One result for each arm. After a warm-up the arms take turns, each turn on new tokens.
std::vector<BenchResult> run_bench_test(Backend& backend, const ModelDescription& model,
                                        const Capacity& capacity, const BenchTest& test,
                                        std::span<const KernelPolicy> arms);

}  // namespace moerun
