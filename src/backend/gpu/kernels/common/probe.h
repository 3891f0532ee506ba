// Which of the build's targets the driver chose for the current GPU.
#pragma once

#include "backend/gpu/vendor.h"

namespace moerun::gpu {

struct Probe {
  cudaError_t status = cudaSuccess;  // Why no kernel runs there, if none does.
  int architecture = 0;              // The virtual one, such as 90.
  bool is_hopper_code = false;  // For sm_90a. Plain sm_90, which an H100 also runs, lacks wgmma.
};

Probe probe_kernels();

}  // namespace moerun::gpu
