#include "bench/tuner.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>
#include <utility>

#include "base/fail.h"

namespace moerun {
namespace {

constexpr int kAny = std::numeric_limits<int>::max();
constexpr int kCpuHiddenSize = 1024;

// A path that takes this many times as long as the batched one will not catch up at larger steps.
constexpr double kFarBehind = 2;

std::string_view chosen_path(const KernelPolicy& policy, const BlockShape& shape, int tokens) {
  return shape.experts > 0 ? path_name(choose_moe_path(policy, shape.width, tokens).path)
                           : path_name(choose_product_path(policy, tokens));
}

// A policy for each path, which takes it at every size. The batched path comes last.
std::vector<KernelPolicy> forcing_policies(const KernelPolicy& policy, const BlockShape& shape) {
  std::vector<KernelPolicy> arms(shape.experts > 0 ? 3 : 2, policy);
  if (shape.experts == 0) {
    arms[0].vector_max_tokens = kAny;
    arms[1].vector_max_tokens = 0;
    return arms;
  }
  arms[0].fused_max_width = kAny;
  arms[0].fused_max_tokens = kAny;
  arms[1].fused = false;
  arms[1].gather_max_tokens = kAny;
  arms[2].fused = false;
  arms[2].gather_max_tokens = 0;
  return arms;
}

std::vector<SweepPoint> sweep_shape(const Device& device, const KernelPolicy& policy,
                                    const Sweep& sweep, const BlockShape& shape,
                                    const SweepObserver& observe) {
  std::vector<Operation> blocks{synthetic_block(shape, 0)};
  const int layers = sweep.layers > 0 ? sweep.layers : layers_to_time(device, blocks.front());
  for (int layer = 1; layer < layers; ++layer) {
    blocks.push_back(synthetic_block(shape, layer));
  }
  BlockTimer timer(device, policy, std::move(blocks), sweep.tokens.back());
  std::vector<KernelPolicy> arms = forcing_policies(policy, shape);
  std::vector<SweepPoint> points;
  for (const int tokens : sweep.tokens) {
    const std::vector<BlockTiming> timings = timer.time(tokens, arms);
    const Measurement& batched = timings.back().seconds;
    SweepPoint point{shape, tokens, {}};
    std::vector<KernelPolicy> contenders;
    for (std::size_t arm = 0; arm < arms.size(); ++arm) {
      const std::string_view path = chosen_path(arms[arm], shape, tokens);
      if (shape.experts > 0 && path_name(timings[arm].path) != path) {
        fail("{} ran {} in place of {} for {} tokens at a width of {}", device.name,
             path_name(timings[arm].path), path, tokens, shape.width);
      }
      const Measurement& seconds = timings[arm].seconds;
      point.timings.push_back({path, seconds});
      if (seconds.median < kFarBehind * batched.median || is_tie(seconds, batched)) {
        contenders.push_back(arms[arm]);
      }
    }
    arms = std::move(contenders);
    observe(point);
    points.push_back(std::move(point));
  }
  return points;
}

// The logarithm of how many times slower than the fastest path the policy's is.
double loss_at(const SweepPoint& point, const KernelPolicy& policy) {
  const auto chosen = std::ranges::find(
      point.timings, chosen_path(policy, point.shape, point.tokens), &PathTiming::path);
  if (chosen == point.timings.end()) {
    return std::log(kFarBehind);
  }
  const Measurement& best = point.fastest().seconds;
  return is_tie(chosen->seconds, best) ? 0 : std::log(chosen->seconds.median / best.median);
}

void fit(KernelPolicy& policy, int Crossovers::* crossover, std::set<int> candidates,
         std::span<const SweepPoint> points) {
  const int start = policy.*crossover;
  candidates.insert(start);
  policy.*crossover = std::ranges::min(candidates, {}, [&](int value) {
    KernelPolicy trial = policy;
    trial.*crossover = value;
    double loss = 0;
    for (const SweepPoint& point : points) {
      loss += loss_at(point, trial);
    }
    return std::pair(loss, std::abs(value - start));
  });
}

}  // namespace

Sweep standard_sweep(DeviceKind device) {
  // As in Qwen3.5, Qwen3, LFM2, gpt-oss, Phi-3.5-MoE and Mixtral.
  Sweep sweep{.dense = {2048, 4096},
              .routed = {{2048, 512, 256, 8},
                         {2048, 768, 128, 8},
                         {2048, 1792, 32, 4},
                         {2880, 2880, 32, 4},
                         {4096, 6400, 16, 2},
                         {4096, 14336, 8, 2}},
              .tokens = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256}};
  if (!is_gpu(device)) {
    sweep.dense.hidden_size = kCpuHiddenSize;
    for (BlockShape& shape : sweep.routed) {
      shape.hidden_size = kCpuHiddenSize;
    }
  }
  return sweep;
}

const PathTiming& SweepPoint::fastest() const {
  return *std::ranges::min_element(timings, {},
                                   [](const PathTiming& timing) { return timing.seconds.median; });
}

KernelPolicy fit_crossovers(KernelPolicy policy, std::span<const SweepPoint> points) {
  std::set<int> widths{0};
  std::set<int> steps;
  std::vector<SweepPoint> of_one_token;
  for (const SweepPoint& point : points) {
    steps.insert(point.tokens);
    if (point.tokens == 1 && point.shape.experts > 0) {
      widths.insert(point.shape.width);
      of_one_token.push_back(point);
    }
  }
  policy.fuses_narrow_longer = false;  // A tuning file has one limit for all widths.
  // One token alone decides the width, and the limit on tokens stays above zero: no gain for many
  // streams may take the fused path from one stream.
  fit(policy, &Crossovers::fused_max_width, widths, of_one_token);
  fit(policy, &Crossovers::fused_max_tokens, steps, points);
  steps.insert(0);
  fit(policy, &Crossovers::gather_max_tokens, steps, points);
  fit(policy, &Crossovers::vector_max_tokens, steps, points);
  return policy;
}

KernelPolicy tune_policy(const Device& device, KernelPolicy policy, const Sweep& sweep,
                         const SweepObserver& observe) {
  // Dense products come first, since the router is one.
  policy = fit_crossovers(policy, sweep_shape(device, policy, sweep, sweep.dense, observe));
  std::vector<SweepPoint> points;
  for (const BlockShape& shape : sweep.routed) {
    std::ranges::move(sweep_shape(device, policy, sweep, shape, observe),
                      std::back_inserter(points));
  }
  return fit_crossovers(policy, points);
}

}  // namespace moerun
