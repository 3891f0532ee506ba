#include "backend/gpu/kernels/routing/routing.cuh"

namespace moerun::gpu {
namespace {

__global__ void route_kernel(Route route) {
  wait_then_start_next();
  const Routing& routing = route.routing;
  const int token = blockIdx.x * Route::kWarps + warp_index();
  if (token >= route.tokens) {
    return;
  }
  const int expert = choose_rows(routing, token);
  const float weight = routing_weight(routing, token, expert);
  if (lane_index() < routing.token_rows) {
    const int row = token * routing.token_rows + lane_index();
    route.out.experts[row] = expert;
    route.out.weights[row] = weight;
    route.out.input_scales[row] = input_scale(routing, scores_of(routing, token), expert);
    route.out.by_expert[expert * route.tokens + count_row(routing, expert)] = row;
  }
}

}  // namespace

void launch_kernel(Queue& queue, const Route& job, const LaunchShape& shape) {
  enqueue(queue, route_kernel, shape, job);
}

}  // namespace moerun::gpu
