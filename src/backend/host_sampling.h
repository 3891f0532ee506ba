// The rule of sampling.h, on the host.
#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"

namespace moerun {

// [vocab_size], or empty if the rule does not penalize.
std::vector<TokenUse> token_uses(const SamplingRule& rule, const TokensSoFar& tokens,
                                 int vocab_size);

// Draws a token, or returns kNotFinite. `uses` is [vocab_size] if the rule penalizes, and `logits`
// are adjusted in place. `position` is that of the token that gave them. `mask` may be empty.
TokenId sample_token(std::span<float> logits, std::span<const TokenUse> uses,
                     const SamplingRule& rule, int position, std::span<const TokenBias> biases = {},
                     std::span<const MaskWord> mask = {});

}  // namespace moerun
