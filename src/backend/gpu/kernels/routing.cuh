// Top-k by one warp. The fused path repeats it in every warp, which costs less than a phase.
#pragma once

#include "backend/gpu/kernels/ptx.cuh"
#include "backend/gpu/kernels/routing.h"

namespace moerun::gpu {

// Lane r holds the choice of rank r.
struct Choice {
  int expert = 0;
  float logit = -INFINITY;
};

template <int kPerLane>
__device__ inline Choice choose_among(const float* scores, int experts, int ranks) {
  const int lane = lane_index();
  std::uint32_t keys[kPerLane];  // Zero once taken, so even a NaN's key is above that.
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarpLanes + lane;
    const float score = scores[min(expert, experts - 1)];
    keys[i] = expert < experts ? max(order_key(score), 1U) : 0;
  }
  Choice choice;
#pragma unroll 1
  for (int rank = 0; rank < ranks; ++rank) {
    std::uint32_t own_key = keys[0];
    int own_expert = lane;
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) {
      own_expert = keys[i] > own_key ? i * kWarpLanes + lane : own_expert;
      own_key = max(own_key, keys[i]);
    }
    const std::uint32_t best_key = __reduce_max_sync(kAllLanes, own_key);
    const int best = __reduce_min_sync(kAllLanes, own_key == best_key ? own_expert : kMaxExperts);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      keys[i] = i * kWarpLanes + lane == best ? 0 : keys[i];
    }
    if (lane == rank) {
      choice = {best, value_of_key(best_key)};
    }
  }
  return choice;
}

// The first `ranks` choices of a token.
__device__ inline Choice choose_experts(const Routing& routing, int token, int ranks) {
  const float* scores = routing.scores + token * routing.stride;
  return routing.experts <= 4 * kWarpLanes
             ? choose_among<4>(scores, routing.experts, ranks)
             : choose_among<kMaxExperts / kWarpLanes>(scores, routing.experts, ranks);
}

// The weight of this lane's choice. All top_k have been made.
__device__ inline float routing_weight(const Routing& routing, int token, const Choice& choice) {
  const float best = __shfl_sync(kAllLanes, choice.logit, 0);
  const float share = __expf(choice.logit - best);
  float total = share;
  if (routing.rule == RouterRule::softmax_of_all) {
    total = 0;
    for (int expert = lane_index(); expert < routing.experts; expert += kWarpLanes) {
      total += __expf(routing.scores[token * routing.stride + expert] - best);
    }
  }
  return __fdividef(share, sum_lanes(total));
}

// Counts a routed row, and returns its place among the expert's.
__device__ inline int count_row(const Routing& routing, int expert) {
  const int place = atomicAdd(routing.counts + expert, 1);
  if (place == 0) {
    atomicAdd(routing.distinct_total, 1);
  }
  return place;
}

}  // namespace moerun::gpu
