// A block's threads as fibers, and a cluster's blocks as threads that take turns.
#include <boost/context/detail/fcontext.hpp>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <semaphore>
#include <thread>
#include <utility>

#include "emulator.h"

dim3 threadIdx;
dim3 blockIdx;
dim3 blockDim;
dim3 gridDim;

constexpr int kGuardBytes = 1024;
alignas(1024) thread_local std::uint8_t
    moerun::gpu::swizzled_memory[moerun::gpu::kEmulatedSharedBytes + kGuardBytes];

namespace emulator {
namespace {

namespace context = boost::context::detail;

constexpr int kLanes = 32;
constexpr int kMostThreads = 1024;
constexpr int kMostClusterBlocks = 8;
constexpr int kStackBytes = (48 << 10) + 192;  // Uneven, so that stacks spread over the cache.
constexpr int kMostPauses = 1 << 24;

void require(bool holds, const char* fault) {
  if (!holds) {
    std::fprintf(stderr, "emulated block %u, %u, %u: %s\n", blockIdx.x, blockIdx.y, blockIdx.z,
                 fault);
    std::abort();
  }
}

struct Fiber {
  context::fcontext_t context = nullptr;
  unsigned index = 0;
  int exchanges = 0;
  int cluster_waits = 0;
  // An empty function ends a group.
  std::vector<std::function<void()>> unfinished[2];
};

struct Meeting {
  std::vector<Fiber*> waiting;
  int arrived = 0;
  int votes = 0;
  int outcome = 0;
};

struct Warp {
  Gift gifts[2][kLanes];
  Meeting meeting;
  int alive = 0;
};

struct Block {
  std::unique_ptr<char[]> stacks =
      std::make_unique_for_overwrite<char[]>(kMostThreads * kStackBytes);
  Fiber fibers[kMostThreads];
  Warp warps[kMostThreads / kLanes];
  Meeting barriers[16];
  std::deque<Fiber*> ready;
  std::vector<Fiber*> awaiting_cluster;
  Fiber scheduler;
  Fiber* running = nullptr;
  int alive = 0;
  int pauses = 0;
  dim3 index;
  std::uint8_t* shared = nullptr;
  std::binary_semaphore turn{0};
};

struct Cluster {
  const std::function<void()>* kernel = nullptr;
  int shared_bytes = 0;
  int size = 1;
  int arrivals = 0;
  std::unique_ptr<Block> blocks[kMostClusterBlocks];
  std::binary_semaphore returned{0};
};

Cluster& cluster = *new Cluster;  // Its threads outlive main.
Block* block = nullptr;

void resume(context::transfer_t from) {
  static_cast<Fiber*>(from.data)->context = from.fctx;
}

void switch_to_next() {
  Fiber* const own = block->running;
  Fiber* next = &block->scheduler;
  if (!block->ready.empty()) {
    next = block->ready.front();
    block->ready.pop_front();
  }
  if (next != own) {
    block->running = next;
    threadIdx.x = next->index;
    resume(context::jump_fcontext(next->context, own));
  }
}

void release_if_complete(Meeting& meeting, int threads) {
  if (meeting.arrived > 0 && meeting.arrived >= threads) {
    block->ready.insert(block->ready.begin(), meeting.waiting.begin(), meeting.waiting.end());
    meeting.waiting.clear();
    meeting.arrived = 0;
    meeting.outcome = std::exchange(meeting.votes, 0);
  }
}

void attend(Meeting& meeting, int threads, bool waits) {
  ++meeting.arrived;
  if (waits) {
    meeting.waiting.push_back(block->running);
  }
  release_if_complete(meeting, threads);
  if (waits) {
    switch_to_next();
  }
}

void run_fiber(context::transfer_t from) {
  resume(from);
  (*cluster.kernel)();
  for (const Unit unit : {Unit::copies, Unit::products}) {
    block->running->unfinished[static_cast<int>(unit)].clear();
  }
  Warp& warp = block->warps[threadIdx.x / kLanes];
  release_if_complete(warp.meeting, --warp.alive);
  release_if_complete(block->barriers[0], --block->alive);
  switch_to_next();
}

// Warps start in rising order in some blocks, and in falling order in the others.
void start_block() {
  block->shared = moerun::gpu::swizzled_memory;
  std::memset(block->shared, 0xff, cluster.shared_bytes + kGuardBytes);
  const unsigned warps = blockDim.x / kLanes;
  const bool falls = (blockIdx.x + blockIdx.y + blockIdx.z) % 2 == 1;
  for (unsigned i = 0; i < blockDim.x; ++i) {
    const unsigned index = falls ? (warps - 1 - i / kLanes) * kLanes + i % kLanes : i;
    Fiber& fiber = block->fibers[index];
    fiber.context =
        context::make_fcontext(&block->stacks[(index + 1) * kStackBytes], kStackBytes, run_fiber);
    fiber.index = index;
    fiber.exchanges = 0;
    fiber.cluster_waits = 0;
    block->warps[index / kLanes].alive = kLanes;
    block->ready.push_back(&fiber);
  }
  block->alive = static_cast<int>(blockDim.x);
  block->pauses = 0;
}

// Until all its threads have ended, or wait for the cluster.
void advance_block() {
  blockIdx = block->index;
  if (block->alive == 0) {
    start_block();
  }
  block->ready.insert(block->ready.end(), block->awaiting_cluster.begin(),
                      block->awaiting_cluster.end());
  block->awaiting_cluster.clear();
  block->running = &block->scheduler;
  switch_to_next();
  require(block->alive == 0 || !block->awaiting_cluster.empty(), "its threads wait for ever");
  for (int i = 0; i < kGuardBytes; ++i) {
    require(block->shared[cluster.shared_bytes + i] == 0xff, "it wrote past its shared memory");
  }
}

void give_turn(int rank) {
  block = cluster.blocks[rank].get();
  if (rank == 0) {
    advance_block();
    return;
  }
  block->turn.release();
  cluster.returned.acquire();
}

void add_block(int rank) {
  cluster.blocks[rank] = std::make_unique<Block>();
  if (rank > 0) {
    std::thread([own = cluster.blocks[rank].get()] {
      while (true) {
        own->turn.acquire();
        advance_block();
        cluster.returned.release();
      }
    }).detach();
  }
}

void run_cluster(dim3 first) {
  cluster.arrivals = 0;
  for (int rank = 0; rank < cluster.size; ++rank) {
    if (!cluster.blocks[rank]) {
      add_block(rank);
    }
    cluster.blocks[rank]->index = {first.x, first.y, first.z + rank};
    give_turn(rank);
  }
  for (int round = 0, alive = 1; alive > 0; ++round) {
    require(round < 1000, "its cluster waits for ever");
    alive = 0;
    for (int rank = 0; rank < cluster.size; ++rank) {
      if (cluster.blocks[rank]->alive > 0) {
        give_turn(rank);
        alive += block->alive;
      }
    }
  }
}

std::vector<std::function<void()>>& unfinished(Unit unit) {
  return block->running->unfinished[static_cast<int>(unit)];
}

}  // namespace

void run_grid(const std::function<void()>& kernel, dim3 blocks, int threads, int shared_bytes,
              int cluster_blocks) {
  require(threads > 0 && threads <= kMostThreads && threads % kLanes == 0, "bad count of threads");
  require(blocks.x * blocks.y * blocks.z > 0 && blocks.y < 65536 && blocks.z < 65536, "bad grid");
  require(shared_bytes <= moerun::gpu::kEmulatedSharedBytes, "too much shared memory");
  gridDim = blocks;
  blockDim = dim3(threads);
  threadIdx = {0, 0, 0};
  cluster.kernel = &kernel;
  cluster.shared_bytes = shared_bytes;
  cluster.size = cluster_blocks;
  for (unsigned z = 0; z < blocks.z; z += cluster_blocks) {
    for (unsigned y = 0; y < blocks.y; ++y) {
      for (unsigned x = 0; x < blocks.x; ++x) {
        run_cluster({x, y, z});
      }
    }
  }
}

const Gift* exchange(const Gift& own) {
  Warp& warp = block->warps[threadIdx.x / kLanes];
  Gift* const gifts = warp.gifts[block->running->exchanges++ % 2];
  gifts[threadIdx.x % kLanes] = own;
  attend(warp.meeting, warp.alive, true);
  return gifts;
}

int meet(int barrier, int threads, bool vote, bool waits) {
  Meeting& meeting = block->barriers[barrier];
  meeting.votes += vote ? 1 : 0;
  attend(meeting, barrier == 0 ? block->alive : threads, waits);
  return meeting.outcome;
}

void arrive_in_cluster() {
  ++cluster.arrivals;
}

void wait_for_cluster() {
  const int needed = ++block->running->cluster_waits * cluster.size * static_cast<int>(blockDim.x);
  while (cluster.arrivals < needed) {
    block->awaiting_cluster.push_back(block->running);
    switch_to_next();
  }
}

void pause() {
  require(++block->pauses < kMostPauses, "a thread waits for ever");
  block->ready.push_back(block->running);
  switch_to_next();
}

std::uint8_t* shared(std::uint32_t address, int rank) {
  return (rank < 0 ? block : cluster.blocks[rank].get())->shared +
         static_cast<std::int32_t>(address);
}

void begin(Unit unit, std::function<void()> work) {
  unfinished(unit).push_back(std::move(work));
}

void commit(Unit unit) {
  unfinished(unit).emplace_back();
}

void wait(Unit unit, int pending) {
  auto& works = unfinished(unit);
  auto end = works.end();
  for (int groups = 0; end != works.begin() && (*(end - 1) || groups++ < pending);) {
    --end;
  }
  for (auto work = works.begin(); work != end; ++work) {
    if (*work) {
      (*work)();
    }
  }
  works.erase(works.begin(), end);
}

std::function<void()> take_last(Unit unit) {
  if (unfinished(unit).empty() || !unfinished(unit).back()) {
    return {};
  }
  std::function<void()> last = std::move(unfinished(unit).back());
  unfinished(unit).pop_back();
  return last;
}

}  // namespace emulator
