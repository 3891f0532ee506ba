#pragma once

#include <optional>
#include <span>

#include "engine/request.h"

namespace moerun {

// The log-softmax of [vocab_size] logits at `chosen`, and at the `top` largest. Nothing if a logit
// is not finite.
std::optional<Logprobs> logprobs_of(std::span<const float> logits, TokenId chosen, int top);

}  // namespace moerun
