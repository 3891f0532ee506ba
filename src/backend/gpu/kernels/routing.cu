#include "backend/gpu/kernels/routing.cuh"

namespace moerun::gpu {
namespace {

constexpr int kWarps = 4;

// A warp routes a token.
__global__ void route_kernel(Route route) {
  wait_then_start_next();
  const Routing& routing = route.routing;
  const int token = blockIdx.x * kWarps + warp_index();
  if (token >= route.tokens) {
    return;
  }
  const Choice choice = choose_experts(routing, token, routing.top_k);
  const float weight = routing_weight(routing, token, choice);
  if (lane_index() < routing.top_k) {
    const int row = token * routing.top_k + lane_index();
    route.out.experts[row] = choice.expert;
    route.out.weights[row] = weight;
    route.out.by_expert[choice.expert * route.tokens + count_row(routing, choice.expert)] = row;
  }
}

}  // namespace

void launch_route(Queue& queue, const Route& route) {
  queue.launch(route_kernel, {dim3(ceil_div(route.tokens, kWarps)), kWarps * kWarpLanes}, route);
}

}  // namespace moerun::gpu
