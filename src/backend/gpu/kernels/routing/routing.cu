#include "backend/gpu/kernels/routing/routing.cuh"

namespace moerun::gpu {
namespace {

// As count_row, by the whole block, which makes one atomic sum in device memory for each expert.
// Those of all blocks take turns.
__device__ int count_rows_together(const Routing& routing, int expert, bool has_row) {
  __shared__ int counts[kMaxExperts + kMaxTokenRows];
  for (int i = threadIdx.x; i < routing.stack_experts(); i += blockDim.x) {
    counts[i] = 0;
  }
  __syncthreads();
  const int place = has_row ? atomicAdd(counts + expert, 1) : 0;
  __syncthreads();
  for (int i = threadIdx.x; i < routing.stack_experts(); i += blockDim.x) {
    counts[i] = counts[i] == 0 ? 0 : count_row(routing, i, counts[i]);
  }
  __syncthreads();
  return has_row ? counts[expert] + place : 0;
}

template <int kWarps>
__global__ __launch_bounds__(kWarps* kWarpLanes) void route_kernel(Route route) {
  wait_then_start_next();
  const Routing& routing = route.routing;
  const int own_token = blockIdx.x * kWarps + warp_index();
  const int token = min(own_token, route.tokens - 1);
  const int expert = choose_rows(routing, token);
  const bool has_row = own_token == token && lane_index() < routing.token_rows;
  int place = 0;
  if constexpr (kWarps == Route::kWarpsOfMany) {
    place = count_rows_together(routing, expert, has_row);
  } else if (has_row) {
    place = count_row(routing, expert);
  }
  const float weight = routing_weight(routing, token, expert);
  if (has_row) {
    const int row = token * routing.token_rows + lane_index();
    route.out.experts[row] = expert;
    route.out.weights[row] = weight;
    route.out.input_scales[row] = input_scale(routing, scores_of(routing, token), expert);
    route.out.by_expert[expert * route.tokens + place] = row;
  }
}

}  // namespace

void launch_kernel(Queue& queue, const Route& job, const LaunchShape& shape) {
  const bool are_many = shape.threads == Route::kWarpsOfMany * kWarpLanes;
  enqueue(queue, are_many ? route_kernel<Route::kWarpsOfMany> : route_kernel<Route::kWarps>, shape,
          job);
}

}  // namespace moerun::gpu
