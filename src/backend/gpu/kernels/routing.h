#pragma once

#include "backend/gpu/runtime.h"
#include "model/description.h"

namespace moerun::gpu {

constexpr int kMaxExperts = 512;  // A warp holds a token's scores in registers.
constexpr int kMaxTopK = 32;      // And a lane holds each choice.

// A router's output and its rule. "Routed row" r is choice r % top_k of token r / top_k.
struct Routing {
  const float* scores = nullptr;  // [tokens, stride]; null for a dense product.
  int stride = 0;
  int experts = 1;
  int top_k = 1;
  RouterRule rule = RouterRule::softmax_of_chosen;
  int* counts = nullptr;  // [experts] routed rows of this block. Zero when a step begins.
  unsigned long long* distinct_total = nullptr;  // Counts the experts that got a row, for reports.
};

// The choices written out, for the grouped and gather paths.
struct RoutedRows {
  int* experts = nullptr;    // [routed rows]
  float* weights = nullptr;  // [routed rows]
  // [experts, tokens]: each expert's routed rows. Their order varies from run to run, and no
  // result depends on it.
  int* by_expert = nullptr;
};

struct Route {
  Routing routing;
  RoutedRows out;
  int tokens = 0;
};

void launch_route(Queue& queue, const Route& route);

}  // namespace moerun::gpu
