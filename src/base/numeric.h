// Small arithmetic that host and device code share.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__HIP__)
#define MOERUN_HOST_DEVICE __attribute__((host, device))
#elif defined(__CUDACC__)
#define MOERUN_HOST_DEVICE __host__ __device__
#else
#define MOERUN_HOST_DEVICE
#endif

namespace moerun {

using TokenId = std::int32_t;

template <class T>
MOERUN_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
MOERUN_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

MOERUN_HOST_DEVICE inline float float_from_bits(std::uint32_t bits) {
  float value = 0;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

MOERUN_HOST_DEVICE inline std::uint32_t bits_of(float value) {
  std::uint32_t bits = 0;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

MOERUN_HOST_DEVICE inline float from_bf16(std::uint16_t bits) {
  return float_from_bits(static_cast<std::uint32_t>(bits) << 16);
}

// Rounds to the nearest, ties to even.
MOERUN_HOST_DEVICE inline std::uint16_t to_bf16(float value) {
  const std::uint32_t bits = bits_of(value);
  if ((bits & 0x7fffffff) > 0x7f800000) {
    return 0x7fc0;  // Rounding could turn a NaN into an infinity or a zero.
  }
  return static_cast<std::uint16_t>((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

MOERUN_HOST_DEVICE inline float from_f16(std::uint16_t bits) {
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  const std::uint32_t magnitude = (bits & 0x7fffU) << 13;
  if ((bits & 0x7c00) == 0x7c00) {
    return float_from_bits(sign | magnitude | 0x7f800000);
  }
  return float_from_bits(sign | magnitude) * 0x1p112F;  // The exponents' biases differ by 112.
}

// The index-th number of the SplitMix64 stream that starts at `seed`. It needs no state, so any
// thread of any backend can draw any element.
MOERUN_HOST_DEVICE constexpr std::uint64_t random_bits(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t x = seed + (index + 1) * 0x9e3779b97f4a7c15ULL;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// Uniform in (0, 1), both ends excluded.
MOERUN_HOST_DEVICE constexpr float random_unit(std::uint64_t seed, std::uint64_t index) {
  return (static_cast<float>(random_bits(seed, index) >> 41) + 0.5F) * 0x1p-23F;
}

}  // namespace moerun
