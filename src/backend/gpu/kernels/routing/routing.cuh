// Top-k by one warp. The fused path repeats it in every warp, which costs less than a phase.
#pragma once

#include "backend/gpu/kernels/common/lanes.cuh"
#include "backend/gpu/kernels/routing/routing.h"

namespace moerun::gpu {

// Lane r holds a token's routed row r.
struct Choice {
  int expert = 0;
  float logit = -INFINITY;  // Or what else the choice was made by.
};

template <int kPerLane>
__device__ inline Choice choose_among(const Routing& routing, const float* scores, int ranks) {
  const int experts = routing.experts;
  const int lane = lane_index();
  std::uint32_t keys[kPerLane];  // Zero once taken, so even a NaN's key is above that.
  float values[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    values[i] = scores[min(i * kWarpLanes + lane, experts - 1)];
  }
  if (routing.selection_bias != nullptr) {  // Without one, the sigmoid changes no order.
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      values[i] =
          sigmoid(values[i]) + routing.selection_bias[min(i * kWarpLanes + lane, experts - 1)];
    }
  }
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    keys[i] = i * kWarpLanes + lane < experts ? max(order_key(values[i]), 1U) : 0;
  }
  Choice choice{experts + lane - routing.top_k};
#pragma unroll 1
  for (int rank = 0; rank < ranks; ++rank) {
    std::uint32_t own_key = keys[0];
    int own_expert = lane;
#pragma unroll
    for (int i = 1; i < kPerLane; ++i) {
      own_expert = keys[i] > own_key ? i * kWarpLanes + lane : own_expert;
      own_key = max(own_key, keys[i]);
    }
    const std::uint32_t best_key = most_of_lanes(own_key);
    const int best = least_of_lanes(own_key == best_key ? own_expert : kMaxExperts);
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
  if (routing.experts <= 4 * kWarpLanes) {
    return choose_among<4>(routing, scores, ranks);
  }
  return routing.experts <= 8 * kWarpLanes
             ? choose_among<8>(routing, scores, ranks)
             : choose_among<kMaxExperts / kWarpLanes>(routing, scores, ranks);
}

// All of a token's routed rows. A stack of shared experts alone has no choices to make.
__device__ inline Choice choose_rows(const Routing& routing, int token) {
  return routing.top_k == 0 ? Choice{lane_index()} : choose_experts(routing, token, routing.top_k);
}

// What multiplies the input of this lane's row.
__device__ inline float input_scale(const Routing& routing, const Choice& choice) {
  const bool scales = routing.rule == RouterRule::sigmoid_on_input && lane_index() < routing.top_k;
  return scales ? sigmoid(choice.logit) : 1;
}

__device__ inline float sparsemixer_weight(const Routing& routing, const float* scores,
                                           const Choice& choice) {
  float weight = 0;
#pragma unroll 1
  for (int rank = 0; rank < routing.top_k; ++rank) {
    const float best = from_lane(choice.logit, rank);
    const int winner = from_lane(choice.expert, rank);
    float total = 0;
#pragma unroll 1
    for (int expert = lane_index(); expert < routing.experts; expert += kWarpLanes) {
      const float logit = scores[expert];
      const bool is_taken = logit > best || (logit == best && expert < winner);
      const bool is_far = best - logit > 2 * routing.jitter * fmaxf(fabsf(logit), best);
      total += is_taken || is_far ? 0 : __expf(logit - best);
    }
    total = sum_lanes(total);
    weight = lane_index() == rank ? __fdividef(1, total) : weight;
  }
  return weight;
}

__device__ inline float weight_by_rule(const Routing& routing, const float* scores,
                                       const Choice& choice) {
  if (routing.rule == RouterRule::sigmoid_on_input) {
    return 1;
  }
  if (routing.rule == RouterRule::sparsemixer) {
    return sparsemixer_weight(routing, scores, choice);
  }
  if (routing.rule == RouterRule::sigmoid_of_chosen) {
    const float share = lane_index() < routing.top_k ? sigmoid(scores[choice.expert]) : 0;
    return __fdividef(share, sum_lanes(share) + 1e-6F);
  }
  const float best = from_lane(choice.logit, 0);
  const float share = __expf(choice.logit - best);
  float total = share;
  if (routing.rule == RouterRule::softmax_of_all) {
    total = 0;
#pragma unroll 1
    for (int expert = lane_index(); expert < routing.experts; expert += kWarpLanes) {
      total += __expf(scores[expert] - best);
    }
  }
  return __fdividef(share, sum_lanes(total));
}

// What multiplies the result of this lane's row. All choices have been made.
__device__ inline float routing_weight(const Routing& routing, int token, const Choice& choice) {
  const float* scores = routing.scores + token * routing.stride;
  const float shared = routing.shared_gate < 0 ? 1 : sigmoid(scores[routing.shared_gate]);
  const float chosen = weight_by_rule(routing, scores, choice) * routing.weight_scale;
  return lane_index() < routing.top_k ? chosen : shared;
}

// Counts a routed row, and returns its place among the expert's.
__device__ inline int count_row(const Routing& routing, int expert) {
  const int place = atomicAdd(routing.counts + expert, 1);
  if (place == 0 && expert < routing.experts) {
    atomicAdd(routing.distinct_total, 1);
  }
  return place;
}

}  // namespace moerun::gpu
