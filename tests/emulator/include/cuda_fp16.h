#pragma once

#include <bit>
#include <cstdint>

using __half = _Float16;

struct alignas(4) __half2 {
  __half x;
  __half y;
};

inline __half2 __hadd2(__half2 a, __half2 b) {
  return {static_cast<__half>(a.x + b.x), static_cast<__half>(a.y + b.y)};
}
inline __half2 __hmul2(__half2 a, __half2 b) {
  return {static_cast<__half>(a.x * b.x), static_cast<__half>(a.y * b.y)};
}

inline __half __float2half(float value) {
  return static_cast<__half>(value);
}
inline float __half2float(__half value) {
  return static_cast<float>(value);
}
inline std::uint16_t __half_as_ushort(__half value) {
  return std::bit_cast<std::uint16_t>(value);
}
inline __half __ushort_as_half(std::uint16_t bits) {
  return std::bit_cast<__half>(bits);
}
