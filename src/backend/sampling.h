// The sampling rule, which every backend follows. Device code includes this file.
//
// 1. Penalties change the logits, biases are added, and a mask drops the tokens that it forbids.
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

// A token has at most two.
struct TokenBias {
  TokenId token = 0;
  float bias = 0;
  int end_position = INT32_MAX;  // It counts for the logits of tokens before this position.
};

constexpr int kMaxBiases = 1024;

// A bias that no logit outweighs. Such a token is still drawn if a mask allows no other.
constexpr float kBanningBias = -1e30F;

// A mask allows token t if bit t % 32 of word t / 32 is set.
using MaskWord = std::uint32_t;
constexpr int kMaskWordBits = 32;

MOERUN_HOST_DEVICE constexpr int mask_words(int vocab_size) {
  return ceil_div(vocab_size, kMaskWordBits);
}

MOERUN_HOST_DEVICE inline bool allows(const MaskWord* mask, TokenId token) {
  return (mask[token / kMaskWordBits] >> token % kMaskWordBits & 1) != 0;
}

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
