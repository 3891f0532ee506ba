// What all kernels of products share.
#pragma once

#include "backend/gpu/kernels/common/lanes.cuh"
#include "backend/gpu/kernels/products/product.h"

namespace moerun::gpu {

// Comparisons, unlike fminf, let a NaN through to the logits, where it is reported.
__device__ inline float activate(const Activation& activation, float gate, float up) {
  gate = gate > activation.limit ? activation.limit : gate;
  up = fabsf(up) > activation.limit ? copysignf(activation.limit, up) : up;
  return gate * sigmoid(activation.sharpness * gate) * (up + activation.up_offset);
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
