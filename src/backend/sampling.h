// The sampling rule, which every backend follows. Device code includes this file.
//
// 1. Penalties change the logits.
// 2. At temperature 0 the largest logit wins, and the lowest id wins a tie. Otherwise:
// 3. top_k keeps a token if fewer than k logits are larger.
// 4. Of those, top_p keeps a token if the larger ones hold less than p of the probability that
//    step 3 kept, at that temperature.
// 5. min_p keeps a token whose probability is at least min_p times the largest.
// 6. The kept token with the largest logit / temperature + gumbel_noise wins.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/numeric.h"

namespace moerun {

struct SamplingRule {
  float temperature = 0;
  int top_k = 0;  // 0 keeps all.
  float top_p = 1;
  float min_p = 0;
  float repetition_penalty = 1;  // On tokens of the prompt and the reply.
  float presence_penalty = 0;    // On tokens of the reply.
  float frequency_penalty = 0;   // For each time that a token is in the reply.
  std::uint64_t seed = 0;

  [[nodiscard]] MOERUN_HOST_DEVICE bool penalizes() const {
    return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0;
  }
};

// A token's use so far: bit 0 is set if the prompt has it, and the rest counts it in the reply.
using TokenUse = std::uint32_t;
constexpr TokenUse kUsedInPrompt = 1;
constexpr TokenUse kUsedInReply = 2;

MOERUN_HOST_DEVICE inline float penalized(float logit, TokenUse use, const SamplingRule& rule) {
  if (use == 0) {
    return logit;
  }
  logit = logit > 0 ? logit / rule.repetition_penalty : logit * rule.repetition_penalty;
  const TokenUse times = use / kUsedInReply;
  if (times == 0) {
    return logit;
  }
  return logit - rule.presence_penalty - rule.frequency_penalty * static_cast<float>(times);
}

// `position` is that of the token whose logits these are, so batching does not change a draw.
MOERUN_HOST_DEVICE inline float gumbel_noise(std::uint64_t seed, int position, TokenId token) {
  return -logf(-logf(random_unit(random_bits(seed, position), token)));
}

}  // namespace moerun
