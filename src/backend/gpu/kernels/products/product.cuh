// What all kernels of products share.
#pragma once

#include "backend/gpu/kernels/common/lanes.cuh"
#include "backend/gpu/kernels/products/product.h"

namespace moerun::gpu {

// Comparisons, unlike fminf, let a NaN through to the logits, where it is reported.
__device__ inline float limited_gate(const DeviceActivation& activation, float gate) {
  return gate > activation.limit ? activation.limit : gate;
}

__device__ inline float factor_of_up(const DeviceActivation& activation, float up) {
  return (fabsf(up) > activation.limit ? copysignf(activation.limit, up) : up) +
         activation.up_offset;
}

__device__ inline float sigmoid_of(const DeviceActivation& activation, float gate) {
  const float slope = fmaf(activation.cubic * gate, gate, activation.linear);
  return fast_reciprocal(1 + fast_exp2(gate * slope));
}

// For Ending::gated.
__device__ inline float activate(const DeviceActivation& activation, float gate, float up) {
  gate = limited_gate(activation, gate);
  return gate * sigmoid_of(activation, gate) * factor_of_up(activation, up);
}

// For Ending::activated.
__device__ inline float activate_apart(const Product& job, float stored_gate, float up) {
  const DeviceActivation& activation = job.activation;
  const bool has_gate = job.out != nullptr;
  const float gate = limited_gate(activation, has_gate ? stored_gate : up);
  const float lead = activation.curve == Curve::sigmoid ? 1 : gate;
  const float share =
      activation.curve == Curve::relu_squared ? fmaxf(gate, 0) : sigmoid_of(activation, gate);
  return lead * share * (has_gate ? factor_of_up(activation, up) : 1);
}

// Lanes 4g to 4g + 3 bring parts of the sums of a strip's rows 2g and 2g + 1. Lanes 2i and 2i + 1
// get the whole of row i's.
__device__ inline float sum_of_own_row(float2 parts) {
  const bool is_even = lane_index() % 4 < 2;
  const float others = from_partner(is_even ? parts.y : parts.x, 2);
  return sum_lanes<1, 2>((is_even ? parts.x : parts.y) + others);
}

// A product that follows its sibling finds its input ready. It waits only as it ends, so that the
// kernel after them, in waiting for it, waits for both.
__device__ inline void await_turn(const Product& job) {
  if (job.order != Order::follows) {
    wait_for_inputs();
  }
  start_next_kernel();
}

__device__ inline void end_turn(const Product& job) {
  if (job.order == Order::follows && blockIdx.x + blockIdx.y + blockIdx.z == 0) {
    wait_for_inputs();
  }
}

}  // namespace moerun::gpu
