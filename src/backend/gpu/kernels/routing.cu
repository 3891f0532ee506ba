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
  const Choice choice = choose_rows(routing, token);
  const float weight = routing_weight(routing, token, choice);
  if (lane_index() < routing.token_rows) {
    const int row = token * routing.token_rows + lane_index();
    route.out.experts[row] = choice.expert;
    route.out.weights[row] = weight;
    if (route.out.input_scales != nullptr) {
      route.out.input_scales[row] = input_scale(routing, choice);
    }
    route.out.by_expert[choice.expert * route.tokens + count_row(routing, choice.expert)] = row;
  }
}

}  // namespace

void launch_route(Queue& queue, const Route& route) {
  queue.launch(route_kernel, {dim3(ceil_div(route.tokens, kWarps)), kWarps * kWarpLanes}, route);
}

}  // namespace moerun::gpu
