#pragma once

#include "backend/gpu/kernels/common/launch.h"
#include "base/numeric.h"
#include "model/formulas.h"

namespace moerun::gpu {

constexpr int kMaxExperts = 512;   // A warp holds a token's scores in registers.
constexpr int kMaxTokenRows = 32;  // And a lane holds each of its routed rows.

// A router's output and its rule. Each token has token_rows "routed rows": its top_k choices, and
// then the parts of a shared expert, which are further experts of the stack that every token gets.
struct Routing {
  // [tokens, stride], and then kMaxExperts of anything: a warp reads on past the end of a row.
  const float* scores = nullptr;
  int stride = 0;
  int experts = 1;  // That the router chooses among.
  int top_k = 1;
  int token_rows = 1;
  RouterRule rule = RouterRule::softmax_of_chosen;
  const float* selection_bias = nullptr;
  const float* expert_scales = nullptr;
  float jitter = 0;
  float weight_scale = 1;
  float sum_epsilon = 0;
  int shared_gate = -1;   // The score that gates the shared expert, if one does.
  int* counts = nullptr;  // [stack_experts()] routed rows of this block. Zero when a step begins.
  unsigned long long* distinct_total =
      nullptr;  // Counts the experts that were chosen, for reports.

  [[nodiscard]] MOERUN_HOST_DEVICE int stack_experts() const {
    return experts + token_rows - top_k;
  }
};

// The choices written out, for the grouped and gather paths. Without dependent launch, the fused
// path passes the first two from gate and up to down.
struct RoutedRows {
  int* experts = nullptr;         // [routed rows]
  float* weights = nullptr;       // [routed rows]
  float* input_scales = nullptr;  // [routed rows]
  // [experts, tokens]: each expert's routed rows. Their order varies from run to run, and no
  // result depends on it.
  int* by_expert = nullptr;
};

// A warp routes a token.
struct Route {
  static constexpr const char* kName = "route";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kWarps = 4;
  static constexpr int kWarpsOfMany = 32;

  Routing routing;
  RoutedRows out;
  int tokens = 0;
};

void launch_kernel(Queue& queue, const Route& job, const LaunchShape& shape);

}  // namespace moerun::gpu
