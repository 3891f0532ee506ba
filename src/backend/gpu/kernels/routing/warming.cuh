#pragma once

#include "backend/gpu/kernels/common/sm90.cuh"
#include "backend/gpu/kernels/routing/routing.cuh"

namespace moerun::gpu {

// By one warp of each block of a kernel that has yet to wait: brings the block's share of the
// experts into L2.
__device__ inline void warm_experts(const Warming& warming) {
  constexpr int kSteps = 8;
  constexpr int kLineBytes = 128;
  const unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  const unsigned picks = warming.tokens * warming.ranks;
  const unsigned shares = gridDim.x * gridDim.y * gridDim.z / picks;
  const unsigned share = block / picks;
  if (share >= shares) {
    return;
  }
  const int rank = block % picks % warming.ranks;
  const int expert =
      from_lane(choose_experts(warming.forecast, block % picks / warming.ranks, rank + 1), rank);
  if (lane_index() >= 2) {
    return;
  }
  const Warming::Stack stack = lane_index() == 0 ? warming.up : warming.down;
  const int step_bytes =
      round_up<unsigned>(ceil_div(stack.expert_bytes, shares * kSteps), kLineBytes);
#pragma unroll 1
  for (int step = 0; step < kSteps; ++step) {
    const int first = (share * kSteps + step) * step_bytes;
    if (const int bytes = min(step_bytes, static_cast<int>(stack.expert_bytes) - first);
        bytes > 0) {
      prefetch_to_l2(stack.tiles + std::int64_t{expert} * stack.expert_bytes + first, bytes);
    }
    sleep_for(warming.pause_ns);
  }
}

}  // namespace moerun::gpu
