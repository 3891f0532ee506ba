#include "backend/gpu/kernels/common/fours.cuh"
#include "backend/gpu/kernels/sampling/logit_cap.h"

namespace moerun::gpu {
namespace {

__global__ void cap_logits_kernel(CapLogits job) {
  wait_then_start_next();
  const int column = 4 * (blockIdx.x * CapLogits::kThreads + threadIdx.x);
  if (column < job.stride) {
    float* const at = job.logits + static_cast<std::int64_t>(blockIdx.y) * job.stride + column;
    const float4 x = load_four(at) * (1 / job.cap);
    store_four(at, float4{tanhf(x.x), tanhf(x.y), tanhf(x.z), tanhf(x.w)} * job.cap);
  }
}

}  // namespace

void launch_kernel(Queue& queue, const CapLogits& job, const LaunchShape& shape) {
  enqueue(queue, cap_logits_kernel, shape, job);
}

}  // namespace moerun::gpu
