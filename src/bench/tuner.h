// Measures where one kernel overtakes another on a device.
#pragma once

#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "bench/block_timer.h"

namespace moerun {

struct Sweep {
  BlockShape dense;
  std::vector<BlockShape> routed;
  std::vector<int> tokens;  // In rising order, from 1.
  int layers = 0;           // 0 for as many as layers_to_time says.
};

// The shapes of real models, with experts 512 to 14,336 wide. A CPU gets a smaller hidden size.
Sweep standard_sweep(DeviceKind device);

struct PathTiming {
  std::string_view path;  // fused, grouped or gather; vector or tiled for a dense block.
  Measurement seconds;    // Of one layer.
};

// A path that has fallen far behind the batched one is left out at larger steps.
struct SweepPoint {
  BlockShape shape;
  int tokens = 0;
  std::vector<PathTiming> timings;

  [[nodiscard]] const PathTiming& fastest() const;
};

// The policy with the crossovers that lose least time over the points. A tie loses none, and of
// equally good values the nearest to the policy's own is taken.
KernelPolicy fit_crossovers(KernelPolicy policy, std::span<const SweepPoint> points);

using SweepObserver = std::function<void(const SweepPoint&)>;

// Runs the sweep at the policy's tier, and fits the crossovers. Throws an Error if the backend
// reports another path than the one that was forced.
KernelPolicy tune_policy(const Device& device, KernelPolicy policy, const Sweep& sweep,
                         const SweepObserver& observe);

}  // namespace moerun
