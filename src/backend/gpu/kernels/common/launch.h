// What the host says to launch a kernel. A job is the kernel's arguments: it has a kName for
// `inspect`, the kKernels that a build needs for it, and an overload of launch_kernel. Headers of
// jobs need no GPU toolkit, so any build can plan a model for any card.
#pragma once

#include <cstdint>

namespace moerun::gpu {

class Queue;

constexpr int kWarpLanes = 32;
constexpr int kMaxClusterBlocks = 8;

// Each includes those before it.
enum class KernelSet : std::uint8_t { none, portable, tensor };

struct Blocks {
  int x = 1;
  int y = 1;
  int z = 1;
};

struct LaunchShape {
  Blocks blocks;
  int threads = 0;
  int shared_bytes = 0;    // A kernel whose need is fixed by its code adds that itself.
  int cluster_blocks = 1;  // Along z.
};

}  // namespace moerun::gpu
