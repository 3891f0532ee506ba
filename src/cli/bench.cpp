#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "backend/gpu_sharing.h"
#include "backend/tuning_file.h"
#include "base/fail.h"
#include "base/files.h"
#include "base/size_text.h"
#include "bench/benchmark.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/timing.h"
#include "runner/setup.h"

namespace moerun::cli {
namespace {

constexpr std::string_view kTableRow =
    "{:8}{:>7}{:>7}{:>8}{:>11}{:>8}{:>8}{:>8}{:>10}  {:9}{:8}{}\n";

// One arm's result of one test.
struct Line {
  const BenchTest& test;
  const BenchResult& result;
  const BenchResult* baseline;  // The default arm's result; null in that arm's own line.
  std::string_view arm;
  Tier tier;
  bool gpu_shared;
};

std::string_view phase_name(Phase phase) {
  return phase == Phase::decode ? "decode" : "prefill";
}

std::vector<BenchTest> tests_of(const BenchOptions& options) {
  const SamplingRule sampling = options.sampling.applied_to({});
  std::vector<BenchTest> tests;
  tests.reserve(options.prompts.size() + 1);
  for (const int tokens : options.prompts) {
    tests.push_back({Phase::prefill, tokens, options.depth, options.streams, sampling});
  }
  if (options.tokens > 0) {
    tests.push_back({Phase::decode, options.tokens, options.depth, options.streams, sampling,
                     options.repeat, options.model.draft, options.accept});
  }
  return tests;
}

double rounded(double value, double per_unit) {
  return std::round(value * per_unit) / per_unit;
}

std::string json_line(const Setup& setup, const Line& line) {
  Json object = {
      {"model", setup.model.name},
      {"device", setup.device.name},
      {"backend", device_kind_name(setup.device.kind)},
      {"arm", line.arm},
      {"test", phase_name(line.test.phase)},
      {"tokens", line.test.tokens},
      {"depth", line.test.depth},
      {"streams", line.test.streams},
      {"tokens_per_s", rounded(line.result.tokens_per_s.median, 1e3)},
      {"spread", rounded(line.result.tokens_per_s.spread, 1e4)},
      {"runs", line.result.runs},
      {"bytes_per_token", line.result.bytes_per_token},
      {"peak_memory_bytes", line.result.peak_memory_bytes},
      {"experts_per_step", rounded(line.result.experts_per_step, 1e3)},
      {"format", setup.expert_format()},
      {"tier", tier_name(line.tier)},
      {"moe_path", path_name(line.result.moe_path)},
      {"gpu_shared", line.gpu_shared},
  };
  if (line.test.repeat) {
    object["repeat"] = *line.test.repeat;
  }
  if (line.test.draft != DraftMode::off) {
    object["draft"] = draft_mode_name(line.test.draft);
    object["tokens_per_round"] = rounded(line.result.tokens_per_round, 1e3);
    object["drafts_per_round"] = rounded(line.result.drafts_per_round, 1e3);
  }
  if (line.test.accept) {
    object["simulated_acceptance"] = *line.test.accept;
  }
  if (line.result.expert_hit_rate) {
    object["expert_hit_rate"] = rounded(*line.result.expert_hit_rate, 1e4);
    object["link_bytes_per_s"] = std::llround(line.result.link_bytes_per_s);
  }
  if (line.baseline != nullptr) {
    object["tie"] = is_tie(line.result.tokens_per_s, line.baseline->tokens_per_s);
  }
  return object.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
}

std::string table_line(const Line& line) {
  const BenchResult& result = line.result;
  const Measurement& rate = result.tokens_per_s;
  std::string arm(line.arm);
  if (line.baseline != nullptr) {
    const Measurement& other = line.baseline->tokens_per_s;
    arm += fmt::format(": {:.2f} times{}", rate.median / other.median,
                       is_tie(rate, other) ? ", a tie" : "");
  }
  if (result.expert_hit_rate) {
    arm += fmt::format(" ({:.0f}% hits, a link of {:.0f} GB/s)", 100 * *result.expert_hit_rate,
                       result.link_bytes_per_s / 1e9);
  }
  if (line.test.draft != DraftMode::off) {
    arm += fmt::format(" ({:.2f} tokens a round{})", result.tokens_per_round,
                       line.test.accept ? ", with simulated acceptance" : "");
  }
  if (line.gpu_shared) {
    arm += " (GPU shared)";
  }
  const double bytes_per_s = rate.median * static_cast<double>(result.bytes_per_token);
  return fmt::format(
      kTableRow, phase_name(line.test.phase), line.test.tokens, line.test.depth, line.test.streams,
      fmt::format("{:.1f}", rate.median), fmt::format("{:.1f}%", 100 * rate.spread),
      fmt::format("{:.1f}", bytes_per_s / 1e9), fmt::format("{:.1f}", result.experts_per_step),
      size_text(result.peak_memory_bytes), tier_name(line.tier), path_name(result.moe_path), arm);
}

}  // namespace

int bench(const BenchOptions& options) {
  const std::vector<BenchTest> tests = tests_of(options);
  Setup setup(options.model, tell);
  const auto versus = [&] {
    return tuned_policy(tuning_file_path(), setup.device,
                        with_assignment(overrides_from_environment(), *options.versus));
  };
  if (options.versus) {
    versus();  // It may be refused, and loading takes long.
  }
  const auto [capacity, backend] = setup.load(bench_demand(tests));
  std::vector<KernelPolicy> arms{setup.policy};
  if (options.versus) {
    arms.push_back(versus());
  }
  if (!options.json) {
    print(fmt::format(kTableRow, "test", "tokens", "depth", "streams", "tok/s", "spread", "GB/s",
                      "experts", "memory", "tier", "path", "arm"));
  }
  for (const BenchTest& test : tests) {
    const bool was_shared = is_shared(setup.device);
    const auto results = run_bench_test(*backend, setup.model, capacity, test, arms);
    const bool shared = was_shared || is_shared(setup.device);
    if (shared) {
      warn_of_sharing(setup.device);
    }
    if (options.versus && arms[0].tier == arms[1].tier &&
        results[0].moe_path == results[1].moe_path) {
      tell(fmt::format("note: {} changed neither the path nor the tier of this {} test",
                       *options.versus, phase_name(test.phase)));
    }
    for (std::size_t arm = 0; arm < arms.size(); ++arm) {
      const std::string name = arm == 0 ? "default" : *options.versus;
      const BenchResult* baseline = arm == 0 ? nullptr : &results.front();
      const Line line{test, results[arm], baseline, name, arms[arm].tier, shared};
      if (!print(options.json ? json_line(setup, line) : table_line(line))) {
        return 0;
      }
    }
  }
  return 0;
}

}  // namespace moerun::cli
