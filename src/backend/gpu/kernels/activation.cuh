#pragma once

#include "backend/gpu/kernels/ptx.cuh"
#include "model/description.h"

namespace moerun::gpu {

// Comparisons, unlike fminf, let a NaN through to the logits, where it is reported.
__device__ inline float activate(const Activation& activation, float gate, float up) {
  gate = gate > activation.limit ? activation.limit : gate;
  up = fabsf(up) > activation.limit ? copysignf(activation.limit, up) : up;
  const float decay = fast_exp2(gate * (-kLog2E * activation.sharpness));
  return __fdividef(gate, 1 + decay) * (up + activation.up_offset);
}

}  // namespace moerun::gpu
