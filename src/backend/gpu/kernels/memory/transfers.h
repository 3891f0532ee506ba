// The jobs that move experts, pages and slots, within a card or between it and the host.
#pragma once

#include "backend/gpu/kernels/memory/cache_policy.h"

namespace moerun::gpu {

// Summed over all steps, for reports.
struct ExpertTraffic {
  unsigned long long distinct;  // That a block's tokens chose.
  unsigned long long needed;    // That a block with experts on the host had to have on the card.
  unsigned long long missed;
};

// Runs the cache's policy. One block, with a thread for each expert.
struct AssignBerths {
  static constexpr const char* kName = "assign berths";
  static constexpr KernelSet kKernels = KernelSet::portable;

  ExpertCache cache;
  CacheStep step;
  const int* pages = nullptr;  // Where CacheStep::pages is, since a graph serves many steps.
  Routing routing;
  bool is_counted = false;  // Whether a Route has counted each expert's rows.
  ExpertTraffic* traffic = nullptr;
};

// Makes the moves that it listed.
struct MoveExperts {
  static constexpr const char* kName = "move experts";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kThreads = 512;

  ExpertCache cache;
};

// Memory of which each slot, or each page of the pool, has its own part.
struct CacheParts {
  std::uint8_t* start = nullptr;
  std::int64_t part_bytes = 0;
  std::int64_t offset = 0;  // Of its part, where a slot's or a page's all lie together.
};

// Copies all the parts of a slot or a page. Blocks are [pieces of a part, parts].
struct CopyParts {
  static constexpr int kThreads = 256;

  // One by its number, or else its parts together in pinned memory.
  struct End {
    int number = 0;
    std::uint8_t* together = nullptr;
  };

  const CacheParts* parts = nullptr;
  End from;
  End to;
};

// These three are no kernels, but are queued like them.

struct Signal {
  static constexpr const char* kName = nullptr;
  static constexpr KernelSet kKernels = KernelSet::portable;

  void* event = nullptr;
};

struct AwaitSignal : Signal {};

struct HostCall {
  static constexpr const char* kName = nullptr;
  static constexpr KernelSet kKernels = KernelSet::portable;

  void (*function)(void*) = nullptr;
  void* argument = nullptr;
};

void launch_kernel(Queue& queue, const AssignBerths& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const MoveExperts& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const CopyParts& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const Signal& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const AwaitSignal& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const HostCall& job, const LaunchShape& shape);

}  // namespace moerun::gpu
