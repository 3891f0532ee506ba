#pragma once

#include <span>

#include "backend/cpu/key_value_cache.h"
#include "backend/cpu/scratch.h"

namespace moerun::cpu {

// What a mixer needs to know of one token of a step. A sequence's tokens are consecutive.
struct TokenPlace {
  CacheView view;
  int position = 0;
  const float* turns = nullptr;  // RoPE's cosines, and then its sines: [head_size].
};

// What a mixer takes beside its weights.
struct MixerNeed {
  ScratchSizes scratch;
  std::int64_t cache_bytes = 0;
};

// A layer's mixer, with the norm before it and what it keeps of each sequence.
class MixerBlock {
 public:
  MixerBlock() = default;
  virtual ~MixerBlock() = default;
  MixerBlock(const MixerBlock&) = delete;
  MixerBlock& operator=(const MixerBlock&) = delete;

  virtual void run(const Machine& machine, std::span<const TokenPlace> places,
                   const Residual& residual, Scratch& scratch) = 0;

  // The slots differ.
  virtual void copy_slot(int from, int to) = 0;

  // Only attention has pages.
  virtual void copy_page(int /*from*/, int /*to*/) {}
};

}  // namespace moerun::cpu
