#pragma once

#include "base/numeric.h"

struct alignas(4) __nv_bfloat162 {
  std::uint16_t x;
  std::uint16_t y;
};

inline __nv_bfloat162 __low2bfloat162(__nv_bfloat162 pair) {
  return {pair.x, pair.x};
}
inline __nv_bfloat162 __high2bfloat162(__nv_bfloat162 pair) {
  return {pair.y, pair.y};
}

inline __nv_bfloat162 __float2bfloat162_rn(float value) {
  return {moerun::to_bf16(value), moerun::to_bf16(value)};
}

// In double, where the host is not slowed by subnormal codes.
inline __nv_bfloat162 __hfma2(__nv_bfloat162 a, __nv_bfloat162 b, __nv_bfloat162 c) {
  const auto one = [](std::uint16_t x, std::uint16_t y, std::uint16_t z) {
    using moerun::from_bf16;
    return moerun::to_bf16(static_cast<float>(double{from_bf16(x)} * from_bf16(y) + from_bf16(z)));
  };
  return {one(a.x, b.x, c.x), one(a.y, b.y, c.y)};
}

inline __nv_bfloat162 __hmul2(__nv_bfloat162 a, __nv_bfloat162 b) {
  return __hfma2(a, b, __float2bfloat162_rn(-0.0F));
}

inline __nv_bfloat162 __hadd2(__nv_bfloat162 a, __nv_bfloat162 b) {
  return __hfma2(a, __float2bfloat162_rn(1), b);
}
