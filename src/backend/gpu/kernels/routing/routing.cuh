// Top-k by one warp. The fused path repeats it in every warp, which costs less than a phase.
#pragma once

#include "backend/gpu/kernels/common/lanes.cuh"
#include "backend/gpu/kernels/routing/routing.h"

namespace moerun::gpu {

// In this file, lane r of a warp holds what belongs to a token's routed row r.

// A lane's first scores. They are loaded as this is made, so other work can hide the wait for them.
struct Scores {
  static constexpr int kLoaded = 4;

  Scores() = default;
  __device__ explicit Scores(const float* of_token) : own(of_token + lane_index()) {
#pragma unroll
    for (int i = 0; i < kLoaded; ++i) {
      loaded[i] = own[i * kWarpLanes];
    }
  }

  __device__ float operator[](int i) const { return i < kLoaded ? loaded[i] : own[i * kWarpLanes]; }

  const float* own;
  float loaded[kLoaded];
};

// The order keys of a lane's experts. Zero stands for none, so even a NaN's key is above that.
template <int kPerLane>
class ExpertKeys {
 public:
  __device__ ExpertKeys(const Routing& routing, const Scores& scores) {
    const int last = routing.experts - 1;
    float values[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      values[i] = scores[i];
    }
    if (routing.selection_bias != nullptr) {  // Without one, the sigmoid changes no order.
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        values[i] = sigmoid(values[i]) + routing.selection_bias[min(expert_at(i), last)];
      }
    }
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const std::uint32_t key = max(order_key(values[i]), kIndices);
      keys_[i] = i * kWarpLanes <= last - lane_index() ? key : 0;
    }
  }

  // With its expert in a key's lowest bits, a round is one reduction. Returns false in the rare
  // case that those bits could have decided.
  __device__ bool choose_quickly(int ranks, int& choice) const {
    std::uint32_t marked[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      marked[i] = (keys_[i] & ~(kIndices - 1)) | expert_at(i);
    }
    std::uint32_t before = 0;
    std::uint32_t least_difference = kIndices;
    std::uint32_t of_lane = 0;
#pragma unroll 1
    for (int rank = 0; rank <= ranks; ++rank) {
      // Keys below the one before wrap around, and so come first.
      std::uint32_t own = 0;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        own = max(own, marked[i] - before);
      }
      const std::uint32_t best = most_of_lanes(own) + before;
      least_difference = min(least_difference, best ^ before);
      of_lane = lane_index() == rank ? best : of_lane;
      before = best;
    }
    choice = lane_index() < ranks ? of_lane % kIndices : choice;
    return least_difference == kIndices;
  }

  __device__ void choose_exactly(int ranks, int& choice) {
#pragma unroll 1
    for (int rank = 0; rank < ranks; ++rank) {
      std::uint32_t own_key = keys_[0];
      int own_expert = expert_at(0);
#pragma unroll
      for (int i = 1; i < kPerLane; ++i) {
        own_expert = keys_[i] > own_key ? expert_at(i) : own_expert;
        own_key = max(own_key, keys_[i]);
      }
      const int best = least_of_lanes(own_key == most_of_lanes(own_key) ? own_expert : kMaxExperts);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        keys_[i] = expert_at(i) == best ? 0 : keys_[i];
      }
      choice = lane_index() == rank ? best : choice;
    }
  }

 private:
  static constexpr std::uint32_t kIndices = kPerLane * kWarpLanes;

  __device__ static int expert_at(int i) { return i * kWarpLanes + lane_index(); }

  std::uint32_t keys_[kPerLane];
};

template <int kPerLane>
__device__ inline int choose_among(const Routing& routing, const Scores& scores, int ranks) {
  ExpertKeys<kPerLane> keys(routing, scores);
  int choice = routing.experts + lane_index() - routing.top_k;
  if (!keys.choose_quickly(ranks, choice)) {
    keys.choose_exactly(ranks, choice);
  }
  return choice;
}

__device__ inline const float* scores_of(const Routing& routing, int token) {
  return routing.scores + token * routing.stride;
}

// The first `ranks` experts of a token.
__device__ inline int choose_experts(const Routing& routing, const Scores& scores, int ranks) {
  if (routing.experts <= 4 * kWarpLanes) {
    return choose_among<4>(routing, scores, ranks);
  }
  return routing.experts <= 8 * kWarpLanes
             ? choose_among<8>(routing, scores, ranks)
             : choose_among<kMaxExperts / kWarpLanes>(routing, scores, ranks);
}

// All of a token's routed rows. A stack of shared experts alone has no choices to make.
__device__ inline int choose_rows(const Routing& routing, int token) {
  return routing.top_k == 0
             ? lane_index()
             : choose_experts(routing, Scores(scores_of(routing, token)), routing.top_k);
}

// What multiplies the input of an expert of the stack.
__device__ inline float input_scale(const Routing& routing, const float* scores, int expert) {
  const bool scales = routing.rule == RouterRule::sigmoid_on_input && expert < routing.experts;
  return scales ? sigmoid(scores[expert]) : 1;
}

struct Choice {
  int expert;
  float logit;
};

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
    const float share = lane_index() < routing.top_k ? sigmoid(choice.logit) : 0;
    return __fdividef(share, sum_lanes(share) + routing.sum_epsilon);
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
__device__ inline float routing_weight(const Routing& routing, int token, int expert) {
  const float* scores = scores_of(routing, token);
  const Choice choice{expert, lane_index() < routing.top_k ? scores[expert] : -INFINITY};
  const float shared = routing.shared_gate < 0 ? 1 : sigmoid(scores[routing.shared_gate]);
  const bool has_scale = routing.expert_scales != nullptr && lane_index() < routing.top_k;
  const float scale = routing.weight_scale * (has_scale ? routing.expert_scales[expert] : 1);
  const float chosen = weight_by_rule(routing, scores, choice) * scale;
  return lane_index() < routing.top_k ? chosen : shared;
}

// Counts routed rows, and returns the first one's place among the expert's.
__device__ inline int count_row(const Routing& routing, int expert, int rows = 1) {
  const int place = atomicAdd(routing.counts + expert, rows);
  if (place == 0 && expert < routing.experts) {
    atomicAdd(routing.distinct_total, 1);
  }
  return place;
}

}  // namespace moerun::gpu
