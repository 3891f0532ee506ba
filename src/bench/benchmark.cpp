#include "bench/benchmark.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

#include "backend/cache_codes.h"
#include "engine/engine.h"
#include "model/facts.h"

namespace moerun {
namespace {

using Clock = std::chrono::steady_clock;

// Quick tests get more runs. Their count stays odd, so that the median is one of them.
constexpr int kLeastRuns = 3;
constexpr int kMostRuns = 9;
constexpr auto kEnoughTime = std::chrono::seconds(2);

// The first timed position. Decoding needs a token to start from.
int start_of(const BenchTest& test) {
  return test.phase == Phase::decode ? std::max(test.depth, 1) : test.depth;
}

std::int64_t end_of(const BenchTest& test) {
  return std::int64_t{start_of(test)} + test.tokens;
}

std::int64_t prompt_tokens_of(const BenchTest& test) {
  return test.phase == Phase::decode ? start_of(test) : end_of(test);
}

std::vector<TokenId> repeating_tokens(const BenchTest& test, int vocab_size, std::uint64_t seed,
                                      TokenId last) {
  std::vector<TokenId> tokens(test.tokens);
  for (std::size_t index = 0; index < tokens.size(); ++index) {
    const std::uint64_t bits = random_bits(seed, index);
    const bool repeats = static_cast<double>(bits >> 32) * 0x1p-32 < *test.repeat;
    last = repeats ? last : static_cast<TokenId>(random_bits(bits, 0) % vocab_size);
    tokens[index] = last;
  }
  return tokens;
}

Request random_request(const BenchTest& test, int vocab_size, int turn, int stream) {
  Request request;
  request.prompt.resize(prompt_tokens_of(test));
  const std::uint64_t seed = random_bits(random_bits(test.sampling.seed, turn), stream);
  for (std::size_t index = 0; index < request.prompt.size(); ++index) {
    request.prompt[index] = static_cast<TokenId>(random_bits(seed, index) % vocab_size);
  }
  if (test.repeat) {
    request.fed_tokens = repeating_tokens(test, vocab_size, seed + 1, request.prompt.back());
  }
  request.simulated_acceptance = test.accept;
  request.sampling = test.sampling;
  request.sampling.seed = ~seed;
  // The prompt's own step gives the first token, and each decode step one more.
  request.max_tokens = test.phase == Phase::decode ? test.tokens + 1 : 1;
  return request;
}

void run_until_idle(Engine& engine) {
  while (engine.busy()) {
    for (const TokenEvent& event : engine.advance().tokens) {
      require_finite(event);
    }
  }
}

// The timed spans of one arm.
struct Runs {
  std::vector<double> rates;
  std::int64_t steps = 0;
  std::int64_t drafts = 0;
  std::int64_t routed_blocks = 0;
  std::int64_t distinct_experts = 0;
  std::int64_t needed_experts = 0;
  std::int64_t missed_experts = 0;
  BackendReport last_report;
};

// No step is queued when the clock starts or stops, so it covers exactly the steps that count.
void run_once(Backend& backend, Engine& engine, const BenchTest& test, int vocab_size, int turn,
              Runs& runs) {
  engine.pause_at(start_of(test));
  for (int stream = 0; stream < test.streams; ++stream) {
    engine.add(random_request(test, vocab_size, turn, stream));
  }
  run_until_idle(engine);
  const BackendReport before = backend.report();
  const std::int64_t steps_before = engine.steps();
  const std::int64_t drafts_before = engine.statistics().drafts;

  const Clock::time_point start = Clock::now();
  engine.resume();
  run_until_idle(engine);
  const std::chrono::duration<double> elapsed = Clock::now() - start;

  runs.rates.push_back(static_cast<double>(test.tokens) * test.streams / elapsed.count());
  runs.steps += engine.steps() - steps_before;
  runs.drafts += engine.statistics().drafts - drafts_before;
  runs.last_report = backend.report();
  runs.routed_blocks += runs.last_report.routed_blocks - before.routed_blocks;
  runs.distinct_experts += runs.last_report.distinct_experts - before.distinct_experts;
  runs.needed_experts += runs.last_report.needed_experts - before.needed_experts;
  runs.missed_experts += runs.last_report.missed_experts - before.missed_experts;
}

// The last step of a long prompt may be of a few tokens, so the first speaks for the rest.
MoePath path_of_first_step(Backend& backend, Engine& engine, BenchTest test, int vocab_size,
                           int step_tokens) {
  test.tokens = std::max(step_tokens / test.streams, 1);
  Runs runs;
  run_once(backend, engine, test, vocab_size, kMostRuns + 1, runs);
  return runs.last_report.moe_path;
}

// A step reads each dense matrix and each distinct expert once, however many tokens it has.
double weight_bytes_per_step(const ModelDescription& model, double experts_per_step) {
  auto bytes = static_cast<double>(weight_bytes_per_token(model));
  for (const Operation* operation : model.operations()) {
    if (const auto* routed = std::get_if<RoutedExperts>(operation)) {
      const auto expert_bytes = static_cast<double>(one_expert_bytes(routed->experts));
      bytes += (experts_per_step - routed->top_k) * expert_bytes;
    }
  }
  return bytes;
}

// What a step over one stream's positions from `first` to `end` moves of a mixer's cache. It reads
// the keys and values that its tokens see, or reads and writes a recurrent state.
std::int64_t cache_bytes(const Operation& operation, CacheType type, std::int64_t first,
                         std::int64_t end) {
  const auto* attention = std::get_if<Attention>(&operation);
  if (attention == nullptr) {
    const CacheNeed need = cache_need(operation);
    return 2 * (need.state_floats - need.rewind_floats) * bytes_of(FloatType::f32);
  }
  const int position_bytes =
      2 * attention->kv_heads * cached_head_bytes(attention->head_size, type);
  if (const std::optional<Indexer>& indexer = attention->indexer) {
    const std::int64_t seen =
        std::min(end, (end - first) * indexer->visible(static_cast<int>(end) - 1));
    return seen * position_bytes +
           end / indexer->group_size * cached_head_bytes(indexer->head_size, CacheType::bf16);
  }
  std::int64_t oldest = 0;
  if (attention->segment > 0) {
    oldest = first - first % attention->segment;
  } else if (attention->window > 0) {
    oldest = std::max<std::int64_t>(first + 1 - attention->window, 0);
  }
  return (end - oldest) * position_bytes;
}

// In a run of `width` tokens at a step.
double cache_bytes_per_stream(const ModelDescription& model, CacheType type, const BenchTest& test,
                              int width) {
  std::int64_t bytes = 0;
  for (const Operation* operation : model.operations()) {
    for (std::int64_t first = start_of(test); first < end_of(test); first += width) {
      bytes += cache_bytes(*operation, type, first, std::min(first + width, end_of(test)));
    }
  }
  return static_cast<double>(bytes);
}

BenchResult summarize(Runs runs, const ModelDescription& model, const Capacity& capacity,
                      const BenchTest& test) {
  BenchResult result;
  result.runs = static_cast<int>(runs.rates.size());
  result.tokens_per_s = measurement_of(std::move(runs.rates));
  result.experts_per_step = static_cast<double>(runs.distinct_experts) /
                            static_cast<double>(std::max<std::int64_t>(runs.routed_blocks, 1));
  const double steps_per_stream = static_cast<double>(runs.steps) / result.runs / test.streams;
  result.tokens_per_round = test.tokens / (steps_per_stream * test.streams);
  result.drafts_per_round =
      static_cast<double>(runs.drafts) / static_cast<double>(runs.steps * test.streams);
  const int width = test.phase == Phase::decode
                        ? std::max(static_cast<int>(std::lround(result.tokens_per_round)), 1)
                        : capacity.step_tokens;
  const double stream_bytes =
      steps_per_stream * weight_bytes_per_step(model, result.experts_per_step) +
      cache_bytes_per_stream(model, capacity.cache_type, test, width);
  result.bytes_per_token = std::llround(stream_bytes / test.tokens);
  result.peak_memory_bytes = runs.last_report.peak_memory_bytes;
  result.moe_path = runs.last_report.moe_path;
  if (runs.needed_experts > 0) {
    result.expert_hit_rate =
        1 - static_cast<double>(runs.missed_experts) / static_cast<double>(runs.needed_experts);
    result.link_bytes_per_s = runs.last_report.link_bytes_per_s;
  }
  return result;
}

}  // namespace

Demand bench_demand(std::span<const BenchTest> tests) {
  Demand demand;
  std::int64_t positions = 0;
  for (const BenchTest& test : tests) {
    positions = std::max(positions, end_of(test));
    demand.step_tokens = std::max(demand.step_tokens, prompt_tokens_of(test) * test.streams);
  }
  demand.positions.assign(tests.front().streams, positions);
  return demand;
}

std::vector<BenchResult> run_bench_test(Backend& backend, const ModelDescription& model,
                                        const Capacity& capacity, const BenchTest& test,
                                        std::span<const KernelPolicy> arms) {
  const DeviceKind device = arms.front().device;
  Engine engine(backend, device, capacity, model, capacity.slots,
                draft_setting(test.draft, device, capacity, model));
  const auto take_turn = [&](int turn, std::vector<Runs>& runs) {
    for (std::size_t arm = 0; arm < arms.size(); ++arm) {
      backend.set_policy(arms[arm]);
      run_once(backend, engine, test, model.vocab_size, turn, runs[arm]);
    }
  };
  std::vector<Runs> warm_up(arms.size());
  take_turn(0, warm_up);

  std::vector<Runs> runs(arms.size());
  const Clock::time_point enough = Clock::now() + kEnoughTime;
  for (int turn = 1; turn <= kMostRuns; ++turn) {
    take_turn(turn, runs);
    if (turn >= kLeastRuns && turn % 2 == 1 && Clock::now() >= enough) {
      break;
    }
  }
  std::vector<BenchResult> results;
  for (std::size_t arm = 0; arm < arms.size(); ++arm) {
    results.push_back(summarize(std::move(runs[arm]), model, capacity, test));
    if (test.phase == Phase::prefill &&
        std::int64_t{test.tokens} * test.streams > capacity.step_tokens) {
      backend.set_policy(arms[arm]);
      results.back().moe_path =
          path_of_first_step(backend, engine, test, model.vocab_size, capacity.step_tokens);
    }
  }
  return results;
}

}  // namespace moerun
