#pragma once

#include <cstdint>

#include "backend/cpu/products.h"

namespace moerun::cpu {

// What a block needs to run the largest step.
struct ScratchSizes {
  std::int64_t inner_values = 0;
  std::int64_t floats = 0;
  std::int64_t shared_inner_values = 0;
};

// The memory that the blocks of a step use in turn.
struct Scratch {
  Scratch(Arena& arena, std::int64_t residual_size, const ScratchSizes& sizes)
      : normalized(arena, residual_size),
        inner(arena, sizes.inner_values),
        shared_inner(arena, sizes.shared_inner_values),
        floats(arena.allocate<float>(sizes.floats)) {}

  static std::int64_t bytes(std::int64_t residual_size, const ScratchSizes& sizes) {
    return Inputs::bytes(residual_size + sizes.inner_values + sizes.shared_inner_values) +
           sizes.floats * bytes_of(FloatType::f32);
  }

  Inputs normalized;    // The residual stream through a block's norm.
  Inputs inner;         // What a block's last product reads.
  Inputs shared_inner;  // The same for a shared expert.
  float* floats;
};

}  // namespace moerun::cpu
