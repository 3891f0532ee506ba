// What the CPU backend asks of a block.
#pragma once

#include <cmath>
#include <functional>
#include <memory>
#include <span>

#include "backend/cpu/key_value_cache.h"
#include "backend/cpu/scratch.h"
#include "backend/rope_tables.h"

namespace moerun::cpu {

// What a block needs to know of one token of a step. A sequence's tokens are consecutive.
struct TokenPlace {
  CacheView view;
  int position = 0;
  const float* turns = nullptr;  // For each RoPE table, its cosines and then its sines.
  int token = 0;
  bool is_draft = false;
};

// The cosines and then the sines of one table.
inline void write_turns(const Rope& rope, int position, float* turns) {
  const std::size_t pairs = rope.frequencies.size();
  for (std::size_t pair = 0; pair < pairs; ++pair) {
    const float angle = static_cast<float>(position) * rope.frequencies[pair];
    turns[pair] = rope.amplitude * std::cos(angle);
    turns[pair + pairs] = rope.amplitude * std::sin(angle);
  }
}

// Scales a head, and turns it by those.
inline void turn(const float* __restrict turns, int head_size, float scale,
                 float* __restrict head) {
  const int half = head_size / 2;
  for (int i = 0; i < half; ++i) {
    const float first = head[i] * scale;
    const float second = head[i + half] * scale;
    head[i] = first * turns[i] - second * turns[i + half];
    head[i + half] = second * turns[i] + first * turns[i + half];
  }
}

// One step, as a block sees it.
struct Pass {
  const Machine& machine;
  std::span<const TokenPlace> places;
  const Residual& residual;
  Scratch& scratch;
  std::function<void(MoePath path, std::span<const int> experts)> record_routing;
};

// What a block is loaded with.
struct Loading {
  const Capacity& capacity;
  Arena& arena;
  ThreadPool& pool;
  RopeTables& ropes;
};

// What a block takes beside its weights.
struct OperationNeed {
  ScratchSizes scratch;
  std::int64_t cache_bytes = 0;
};

// An operation with the norm before it, its weights, and what it keeps of each sequence.
class PackedOperation {
 public:
  PackedOperation() = default;
  virtual ~PackedOperation() = default;
  PackedOperation(const PackedOperation&) = delete;
  PackedOperation& operator=(const PackedOperation&) = delete;

  virtual void run(const Pass& pass) = 0;

  // Leaves the cache as `run` would, for a pass whose result nothing reads.
  virtual void fill_cache(const Pass& pass) { run(pass); }

  // The slots differ.
  virtual void copy_slot(int /*from*/, int /*to*/) {}
  virtual void copy_page(int /*from*/, int /*to*/) {}
};

// The file of each kind of block specializes these two.
template <class Source>
std::unique_ptr<PackedOperation> pack(const Norm& norm, const Source& source,
                                      const Loading& loading);

template <class Source>
OperationNeed need_of(const Source& source, const Capacity& capacity);

}  // namespace moerun::cpu
