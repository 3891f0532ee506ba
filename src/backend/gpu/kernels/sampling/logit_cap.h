#pragma once

#include "backend/gpu/kernels/common/launch.h"

namespace moerun::gpu {

// Each logit y becomes cap * tanh(y / cap). Blocks are [parts of a row, rows].
struct CapLogits {
  static constexpr const char* kName = "cap logits";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kThreads = 256;  // Each takes four.

  float* logits = nullptr;
  int stride = 0;
  float cap = 0;
};

void launch_kernel(Queue& queue, const CapLogits& job, const LaunchShape& shape);

}  // namespace moerun::gpu
