// The part of a description that kernels read. They take minutes to compile, so it stands apart.
#pragma once

#include <cstdint>

namespace moerun {

// With g the argument:
enum class Curve : std::uint8_t {
  swish,    // g * sigmoid(sharpness * g), which is SiLU by default.
  sigmoid,  // sigmoid(sharpness * g)
  gelu,     // g * sigmoid(g * (kGeluLinear + kGeluCubic * g * g)), which equals the form with tanh.
  relu_squared,  // max(g, 0)^2
};

constexpr float kGeluLinear = 1.5957691216057308F;  // 2 sqrt(2 / pi)
constexpr float kGeluCubic = 0.044715F * kGeluLinear;

// curve(min(gate, limit)) * (clamp(up, -limit, limit) + up_offset); or without a gate,
// curve(min(up, limit)). The defaults give SwiGLU.
struct Activation {
  float sharpness = 1;
  float limit = __builtin_huge_valf();
  float up_offset = 0;
  Curve curve = Curve::swish;

  bool operator==(const Activation&) const = default;
};

// How the chosen experts are weighted. The largest logits are chosen; the lower index wins a tie.
enum class RouterRule : std::uint8_t {
  softmax_of_chosen,
  softmax_of_all,
  // Chosen by sigmoid + selection_bias instead. A weight is the sigmoid alone, divided by (the
  // chosen ones' sum + sum_epsilon).
  sigmoid_of_chosen,
  // With m a choice's logit, its weight is its softmax share among the experts j that were not
  // chosen before it and have (m - logit_j) / max(|logit_j|, m) <= 2 * jitter.
  sparsemixer,
  // The sigmoid of the logit multiplies the expert's input, and its result has a weight of one.
  sigmoid_on_input,
};

}  // namespace moerun
