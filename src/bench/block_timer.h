// Times feed-forward blocks on a backend, in a model that has next to nothing else: attention of
// one head over a position or a few, and no output head.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "backend/device.h"
#include "bench/measurement.h"

namespace moerun {

// The size of the one attention head.
constexpr int kTinyWidth = 64;

struct BlockShape {
  int hidden_size = 0;
  int width = 0;
  int experts = 0;  // 0 for a dense block.
  int top_k = 0;
};

// Random q4 weights, which differ by layer.
Operation synthetic_block(const BlockShape& shape, int layer);

// How many such blocks to time together, so that no weight is still in a cache when it is next
// read, and a step's fixed cost is small.
int layers_to_time(const Device& device, const Operation& block);

struct BlockTiming {
  Measurement seconds;           // Of one layer.
  MoePath path = MoePath::none;  // As the backend reported it.
  double experts_per_step = 0;   // The mean number of distinct experts that a layer read.
};

class BlockTimer {
 public:
  // Loads a layer for each block. Throws an Error if the device lacks the memory.
  BlockTimer(const Device& device, const KernelPolicy& policy, std::vector<Operation> blocks,
             int most_tokens);

  // One timing for each arm. After a warm-up the arms take turns, with new tokens in every step.
  // Up to 64 tokens come from a sequence each, as in decode; more are shared among 64 sequences.
  std::vector<BlockTiming> time(int tokens, std::span<const KernelPolicy> arms);

 private:
  // The seconds that one step takes, of `steps` that are queued ahead as far as they can be.
  double run(int tokens, int steps);
  void submit(int tokens);

  bool records_graphs_;
  int layers_;
  Capacity capacity_;
  std::vector<int> pages_;
  std::unique_ptr<Backend> backend_;
  std::uint64_t tokens_drawn_ = 0;
};

}  // namespace moerun
