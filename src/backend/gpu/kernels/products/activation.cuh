#pragma once

#include "backend/gpu/kernels/common/lanes.cuh"
#include "model/description.h"

namespace moerun::gpu {

// Comparisons, unlike fminf, let a NaN through to the logits, where it is reported.
__device__ inline float activate(const Activation& activation, float gate, float up) {
  gate = gate > activation.limit ? activation.limit : gate;
  up = fabsf(up) > activation.limit ? copysignf(activation.limit, up) : up;
  return gate * sigmoid(activation.sharpness * gate) * (up + activation.up_offset);
}

}  // namespace moerun::gpu
