// The rule of the q8 cache, which every backend follows. Device code includes this file.
//
// Each kCacheGroup elements of a head are int8 codes times one scale, of bf16's precision.
#pragma once

#include <cmath>

#include "backend/cache_layout.h"

namespace moerun {

constexpr float kLargestCacheCode = 127;

// A group tries the smallest scale that holds it and the next few bf16 numbers. Without a guide it
// takes the first with the least squared error, which is about a fifth less than any one's.
constexpr int kTriedScales = 8;

// A key's error counts only along the queries that read it, and those resemble its own token's. So
// a key has a guide, the sum of the first few queries of its KV head, and the part of its error
// along that counts extra. A GPU's draft head fills its cache without queries, and so has none.
constexpr int kGuidingQueries = 8;

// What multiplies the squared product of a group's error and its guide.
MOERUN_HOST_DEVICE inline float guide_weight(float squares_of_guide) {
  constexpr float kExtra = 32;  // More gains little on Granite 3.1, and nothing on SmolLM2.
  return squares_of_guide > 0 ? kExtra / squares_of_guide : 0;
}

// `largest` is the group's largest magnitude. If that is zero or not finite, so are all its scales.
MOERUN_HOST_DEVICE inline float cache_scale(float largest, int attempt) {
  const bool is_usual = largest > 0 && largest < HUGE_VALF;
  return from_bf16(to_bf16(largest * (1 / kLargestCacheCode)) + (is_usual ? attempt : 0));
}

// Adding 1.5 * 2^23 rounds to an integer.
MOERUN_HOST_DEVICE inline float cache_error(float value, float scale, float inverse_scale) {
  constexpr float kRounder = 0x1.8p23F;
  return value - ((value * inverse_scale + kRounder) - kRounder) * scale;
}

MOERUN_HOST_DEVICE inline float cache_code(float value, float scale) {
  const float code = scale > 0 ? rintf(value / scale) : 0;
  return fminf(fmaxf(code, -kLargestCacheCode), kLargestCacheCode);
}

// Of one head's key, or its value.
MOERUN_HOST_DEVICE constexpr int cached_head_bytes(int head_size, CacheType type) {
  return type == CacheType::q8 ? head_size + 2 * (head_size / kCacheGroup) : 2 * head_size;
}

}  // namespace moerun
