// What the kernels share. They are written once, in the compiler's vector types. A tier's source
// file defines MOERUN_TIER, the attributes that let a function use its instructions, and supplies
// `Simd`. Compiler flags would not do: they also reach inline functions that other files share.
#pragma once

#include <cstring>
#include <utility>

#include "backend/cpu/kernels.h"

namespace moerun::cpu {

constexpr int kCacheLine = 64;

// How many bytes ahead of its reader a strand is requested: on Zen 5, 1,536 to 2,048 is best.
constexpr int kStrandAhead = 1536;
constexpr int kScalesAhead = kStrandAhead / 2;  // Their strand moves more slowly.

template <int kBytes>
[[gnu::always_inline]] inline void prefetch(const void* address) {
  for (int line = 0; line < kBytes; line += kCacheLine) {
    __builtin_prefetch(static_cast<const std::uint8_t*>(address) + line);
  }
}

// An E4M3 byte, sign-extended, shifted left by 7 and masked, is the f16 of its value over 256.
constexpr int kE4m3Shift = 7;
constexpr std::int16_t kE4m3Mask = ~0x4000;
constexpr float kE4m3Divisor = 256;

constexpr std::uint32_t kEachByte = 0x01010101;

using ByteTable = std::array<std::uint8_t, 16>;

template <class Simd>
struct Vectors {
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;
  static constexpr int kLanes = sizeof(Floats) / sizeof(float);
  static constexpr int kVectors = kPanelRows / kLanes;  // Across a panel.

  // A pair of vectors has the same lanes of both halves of a panel, as a word of bf16 values does.
  static constexpr int kPairs = kVectors / 2;
  static constexpr int first_row(int pair, int half) {
    return pair * kLanes + half * (kPanelRows / 2);
  }

  template <class Vector = Floats>
  MOERUN_TIER static Vector load(const void* address) {
    Vector vector;
    std::memcpy(&vector, address, sizeof vector);
    return vector;
  }

  MOERUN_TIER static void store(float* address, Floats vector) {
    std::memcpy(address, &vector, sizeof vector);
  }

  // Of lanes that hold signed integers.
  MOERUN_TIER static Floats to_floats(Words integers) {
    return __builtin_convertvector(reinterpret_cast<decltype(integers < 0)>(integers), Floats);
  }

  // One load for each lane: x86's gather instructions are very slow on many processors.
  template <int... kLane>
  MOERUN_TIER static Words gather(const std::uint32_t* table, Words indices,
                                  std::integer_sequence<int, kLane...>) {
    return Words{table[indices[kLane]]...};
  }

  MOERUN_TIER static Words gather(const std::uint32_t* table, Words indices) {
    return gather(table, indices, std::make_integer_sequence<int, kLanes>());
  }

  // From one float for each row of a panel.
  MOERUN_TIER static void load_pair(FloatType type, const std::uint8_t* bytes, int pair,
                                    Floats* out) {
    if (type == FloatType::bf16) {
      const auto words = load<Words>(bytes + pair * sizeof(Words));
      out[0] = reinterpret_cast<Floats>(words << 16);
      out[1] = reinterpret_cast<Floats>(words & 0xffff0000);
      return;
    }
    for (int half = 0; half < 2; ++half) {
      const std::uint8_t* const first = bytes + first_row(pair, half) * bytes_of(type);
      out[half] = type == FloatType::f16 ? Simd::load_f16(first) : load(first);
    }
  }

  MOERUN_TIER static void load_rows(FloatType type, const std::uint8_t* bytes,
                                    Floats (&rows)[kVectors]) {
    for (int pair = 0; pair < kPairs; ++pair) {
      Floats halves[2];
      load_pair(type, bytes, pair, halves);
      rows[pair] = halves[0];
      rows[pair + kPairs] = halves[1];
    }
  }

  // A byte for each lane, which is a float's exponent.
  MOERUN_TIER static Floats load_e8m0(const std::uint8_t* bytes) {
    return reinterpret_cast<Floats>(Simd::load_bytes(bytes) << 23);
  }

  template <int kDistance, int... kLane>
  MOERUN_TIER static Floats swap_lanes(Floats x, std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(x, x, (kLane ^ kDistance)...);
  }

  template <int kDistance = kLanes / 2>
  MOERUN_TIER static float sum_of_lanes(Floats x) {
    if constexpr (kDistance == 0) {
      return x[0];
    } else {
      const Floats other = swap_lanes<kDistance>(x, std::make_integer_sequence<int, kLanes>());
      return sum_of_lanes<kDistance / 2>(x + other);
    }
  }

  template <int kDistance = kLanes / 2>
  MOERUN_TIER static float largest_lane(Floats x) {
    if constexpr (kDistance == 0) {
      return x[0];
    } else {
      const Floats other = swap_lanes<kDistance>(x, std::make_integer_sequence<int, kLanes>());
      return largest_lane<kDistance / 2>(other > x ? other : x);
    }
  }
};

}  // namespace moerun::cpu
