// What the host says to launch a kernel. A job is the kernel's arguments: it has a kName for
// `inspect`, the kKernels that a build needs for it, and an overload of launch_kernel. Headers of
// jobs need no GPU toolkit, so any build can plan a model for any card.
#pragma once

#include <cstdint>

namespace moerun::gpu {

class Queue;

constexpr int kWarpLanes = 32;
constexpr int kMaxClusterBlocks = 8;
constexpr int kCommonSharedBytes = 99 << 10;  // That a block can have on an RTX 30.

// Each includes those before it.
enum class KernelSet : std::uint8_t { none, portable, tensor };

// A job that has several kernels names the one that it will launch.
template <class Job>
auto name_of(const Job& job) {
  if constexpr (requires { job.name(); }) {
    return job.name();
  } else {
    return Job::kName;
  }
}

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
  // Blocks that start early go wherever there is room, so two may share an SM while another has
  // none. This asks for an SM each, if there are enough.
  bool is_spread = false;
};

// Queue::launch, for kernels' files, which compile a second sooner without its header.
void enqueue_untyped(Queue& queue, const void* kernel, const LaunchShape& shape, void* arguments);

template <class Arguments>
void enqueue(Queue& queue, void (*kernel)(Arguments), const LaunchShape& shape,
             Arguments arguments) {
  enqueue_untyped(queue, reinterpret_cast<const void*>(kernel), shape, &arguments);
}

}  // namespace moerun::gpu
