// The rule of the q8 cache, which every backend follows. Device code includes this file.
//
// Each kCacheGroup elements of a head are int8 codes times one bf16 scale.
#pragma once

#include <cmath>

#include "backend/cache_layout.h"

namespace moerun {

constexpr float kLargestCacheCode = 127;

// `largest` is the group's largest magnitude.
MOERUN_HOST_DEVICE inline float cache_scale(float largest) {
  return from_bf16(to_bf16(largest * (1 / kLargestCacheCode)));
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
