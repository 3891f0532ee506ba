#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/numeric.h"

namespace moerun {

constexpr int kMaxTopLogprobs = 20;

struct Candidate {
  TokenId token = 0;
  float logprob = 0;
};

// From the log-softmax of the raw logits, before penalties, biases, masks and temperature.
struct Logprobs {
  float chosen = 0;              // Of the token that stands there.
  std::vector<Candidate> top{};  // The likeliest first, and the lowest id first in a tie.
};

// The log-softmax of [vocab_size] logits at `chosen`, and at the `top` largest. Nothing if a logit
// is not finite.
std::optional<Logprobs> logprobs_of(std::span<const float> logits, TokenId chosen, int top);

}  // namespace moerun
