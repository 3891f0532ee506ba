// A token with its score, as one integer that orders by score and then by the lower token.
#pragma once

#include "backend/gpu/kernels/common/lanes.cuh"

namespace moerun::gpu {

using Wide = unsigned long long;

__device__ inline Wide candidate(float score, TokenId token) {
  return static_cast<Wide>(order_key(score)) << 32 | static_cast<unsigned>(~token);
}

__device__ inline TokenId winner_of(Wide best) {
  return ~static_cast<TokenId>(best);
}

__device__ inline float score_of(Wide best) {
  return value_of_key(best >> 32);
}

__device__ inline Wide best_of_lanes(Wide own) {
  const unsigned key = most_of_lanes(static_cast<unsigned>(own >> 32));
  const unsigned token = most_of_lanes(own >> 32 == key ? static_cast<unsigned>(own) : 0);
  return static_cast<Wide>(key) << 32 | token;
}

}  // namespace moerun::gpu
