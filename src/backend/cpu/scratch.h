#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/cpu/products.h"

namespace moerun::cpu {

// What a block needs to run the largest step.
struct ScratchSizes {
  std::int64_t inner_values = 0;
  std::int64_t floats = 0;
  std::int64_t shared_inner_values = 0;
  std::int64_t latent_values = 0;

  void cover(const ScratchSizes& other) {
    inner_values = std::max(inner_values, other.inner_values);
    floats = std::max(floats, other.floats);
    shared_inner_values = std::max(shared_inner_values, other.shared_inner_values);
    latent_values = std::max(latent_values, other.latent_values);
  }
};

// The memory that the blocks of a step use in turn.
struct Scratch {
  Scratch(Arena& arena, std::int64_t residual_size, const ScratchSizes& sizes)
      : normalized(arena, residual_size),
        inner(arena, sizes.inner_values),
        shared_inner(arena, sizes.shared_inner_values),
        latent(arena, sizes.latent_values),
        floats(arena.allocate<float>(sizes.floats)) {}

  static std::int64_t bytes(std::int64_t residual_size, const ScratchSizes& sizes) {
    return Inputs::bytes(residual_size + sizes.inner_values + sizes.shared_inner_values +
                         sizes.latent_values) +
           sizes.floats * bytes_of(FloatType::f32);
  }

  Inputs normalized;    // The residual stream through a block's norm.
  Inputs inner;         // What a block's last product reads.
  Inputs shared_inner;  // The same for a shared expert.
  Inputs latent;        // What latent experts read, and then their sum.
  float* floats;
};

}  // namespace moerun::cpu
