#pragma once

#include <cmath>
#include <span>

#include "model/description.h"

namespace moerun::cpu {

inline float logistic(float x) {
  return 1 / (1 + std::exp(-x));
}

inline float result_scale(const RoutedExperts& block, int expert) {
  return block.weight_scale * (block.expert_scales.empty() ? 1 : block.expert_scales[expert]);
}

// Applies the block's rule to one token's router logits, [experts], and writes its top_k experts,
// the best first, and their weights. A weight includes result_scale, except with sigmoid_on_input:
// there it is the factor on the expert's input, and the caller multiplies the result by
// result_scale. The experts are distinct and in range even if the logits are not finite.
void route_token(const RoutedExperts& block, std::span<const float> logits, std::span<int> experts,
                 std::span<float> weights);

}  // namespace moerun::cpu
