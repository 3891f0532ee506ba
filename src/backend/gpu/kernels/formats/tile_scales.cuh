// How the scales that follow a tile's codes are stored, and how they turn a pair of codes into two
// weights: `widen` in f32, and `apply` in bf16 for tensor cores. Codes arrive as very small bf16
// numbers, and a scale cannot take the whole power of two that corrects that, so the weights come
// out kFactor times too small.
#pragma once

#include "backend/gpu/kernels/formats/tile_codes.cuh"

#if MOERUN_PTX
#include <cuda_bf16.h>
#endif

namespace moerun::gpu {

constexpr int kFactorExponent = 32;
constexpr float kSmallWeightFactor = 0x1p32F;

__device__ inline float2 widen_pair(std::uint32_t pair, float scale) {
  return {low_half(pair) * scale, high_half(pair) * scale};
}

// `scales` has the even row's in its low half, and the odd row's in its high half.
__device__ inline float scale_of_row(std::uint32_t scales, int row) {
  return row == 0 ? low_half(scales) : high_half(scales);
}

#if MOERUN_PTX
__device__ inline __nv_bfloat162 as_bf16_pair(std::uint32_t bits) {
  return *reinterpret_cast<const __nv_bfloat162*>(&bits);
}

__device__ inline std::uint32_t bits_of_pair(__nv_bfloat162 pair) {
  return *reinterpret_cast<const std::uint32_t*>(&pair);
}

__device__ inline std::uint32_t times_row_scale(std::uint32_t pair, std::uint32_t scales, int row) {
  const __nv_bfloat162 both = as_bf16_pair(scales);
  return bits_of_pair(
      __hmul2(as_bf16_pair(pair), row == 0 ? __low2bfloat162(both) : __high2bfloat162(both)));
}
#endif

// The group of a tile's first or second half.
__device__ inline int group_of_half(const Format& format, int half) {
  return format.group < kTileColumns ? half : 0;
}

struct NoScales {
  static constexpr float kFactor = 1;
  static constexpr int kMaxBytes = 0;

  template <class Codes, class Source>
  __device__ static void pack(const Source&, const Format&, std::uint8_t*) {}
  __device__ void load(const std::uint8_t*, const Format&) {}
  __device__ float2 widen(std::uint32_t pair, int /*step*/, int /*row*/) const {
    return widen_pair(pair, 1);
  }
  __device__ std::uint32_t apply(std::uint32_t pair, int /*step*/, int /*row*/) const {
    return pair;
  }
};

// Affine, in bf16, for up to kGroups groups. Read as bf16, a byte c is exactly c * 2^-133, so one
// multiply-add, with a single rounding, decodes two weights.
template <int kGroups>
struct Bf16Affine {
  static constexpr float kFactor = kSmallWeightFactor;
  static constexpr int kMaxBytes = kGroups * kStripRows * 4;
  uint2 rows[kGroups];  // The scale and, above it, the bias of each row.

  template <class Codes, class Source>
  __device__ static void pack(const Source& source, const Format& format, std::uint8_t* out) {
    const int row = lane_index() % 2;
    const int group = lane_index() % 4 / 2;
    if (group < groups_in_tile(format)) {
      const int column = group * format.group;
      const float scale = source.scale(row, column) * (0x1p101F / Codes::pair_factor(row));
      reinterpret_cast<std::uint32_t*>(out)[group * kStripRows + lane_index() / 4 * 2 + row] =
          pack_bf16(scale, source.bias(row, column) / kFactor);
    }
  }

  __device__ void load(const std::uint8_t* from, const Format& format) {
#pragma unroll
    for (int half = 0; half < kGroups; ++half) {
      const int index = group_of_half(format, half) * kStripRows / 2 + lane_index() / 4;
      rows[half] = reinterpret_cast<const uint2*>(from)[index];
    }
  }

  __device__ std::uint32_t scale_and_bias(int step, int row) const {
    const uint2 both = rows[step * kGroups / kTileSteps];
    return row == 0 ? both.x : both.y;
  }

  __device__ float2 widen(std::uint32_t pair, int step, int row) const {
    const std::uint32_t own = scale_and_bias(step, row);
    return {fmaf(low_half(pair), low_half(own), high_half(own)),
            fmaf(high_half(pair), low_half(own), high_half(own))};
  }

#if MOERUN_PTX
  __device__ std::uint32_t apply(std::uint32_t pair, int step, int row) const {
    const __nv_bfloat162 own = as_bf16_pair(scale_and_bias(step, row));
    return bits_of_pair(__hfma2(as_bf16_pair(pair), __low2bfloat162(own), __high2bfloat162(own)));
  }
#endif
};

// Affine, in f16 or f32, which keep their type: [group, pair of rows, {scale, scale, bias, bias}].
// It decodes in f32, at three times the work.
struct WideAffine {
  static constexpr float kFactor = 1;
  static constexpr int kMaxBytes = 2 * kStripRows * 8;
  float4 halves[2];

  template <class Codes, class Source>
  __device__ static void pack(const Source& source, const Format& format, std::uint8_t* out) {
    const int row = lane_index() % 2;
    for (int group = 0; group < groups_in_tile(format); ++group) {
      const int column = group * format.group;
      const float value =
          lane_index() % 4 < 2 ? source.scale(row, column) : source.bias(row, column);
      const int index = group * kWarpLanes + lane_index();
      if (format.type == FloatType::f32) {
        reinterpret_cast<float*>(out)[index] = value;
      } else {
        reinterpret_cast<std::uint16_t*>(out)[index] = f16_bits(value);
      }
    }
  }

  __device__ void load(const std::uint8_t* from, const Format& format) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = group_of_half(format, half) * kStripRows / 2 + lane_index() / 4;
      if (format.type == FloatType::f32) {
        halves[half] = reinterpret_cast<const float4*>(from)[index];
      } else {
        const uint2 pairs = reinterpret_cast<const uint2*>(from)[index];
        halves[half] = {f16_value(pairs.x), f16_value(pairs.x >> 16), f16_value(pairs.y),
                        f16_value(pairs.y >> 16)};
      }
    }
  }

  __device__ float2 widen(std::uint32_t pair, int step, int row) const {
    constexpr std::uint32_t kTwoTo23 = 0x4b000000;  // Its last bit counts ones.
    const float low = __uint_as_float(__byte_perm(pair, kTwoTo23, 0x7610)) - 0x1p23F;
    const float high = __uint_as_float(__byte_perm(pair, kTwoTo23, 0x7632)) - 0x1p23F;
    const float scale = row == 0 ? halves[step / 2].x : halves[step / 2].y;
    const float bias = row == 0 ? halves[step / 2].z : halves[step / 2].w;
    return {fmaf(low, scale, bias), fmaf(high, scale, bias)};
  }

  __device__ std::uint32_t apply(std::uint32_t pair, int step, int row) const {
    const float2 weights = widen(pair, step, row);
    return pack_bf16(weights.x, weights.y);
  }
};

// A power of two for each 32 columns: [pair of rows, row, half].
struct ExponentScales {
  static constexpr float kFactor = kSmallWeightFactor;
  static constexpr int kMaxBytes = 2 * kStripRows;
  std::uint32_t halves[2];

  // An exponent that overflows gives infinity.
  template <class Codes, class Source>
  __device__ static void pack(const Source& source, const Format& /*format*/, std::uint8_t* out) {
    const int exponent = source.scale_byte(lane_index() % 4 / 2, 32 * (lane_index() % 2));
    out[lane_index()] = min(exponent - Codes::kExponent - kFactorExponent, 255);
  }

  __device__ void load(const std::uint8_t* from, const Format& /*format*/) {
    const std::uint32_t bytes = reinterpret_cast<const std::uint32_t*>(from)[lane_index() / 4];
    halves[0] = bytes << 7 & 0x7f807f80;
    halves[1] = bytes >> 1 & 0x7f807f80;
  }

  __device__ float2 widen(std::uint32_t pair, int step, int row) const {
    return widen_pair(pair, scale_of_row(halves[step / 2], row));
  }

#if MOERUN_PTX
  __device__ std::uint32_t apply(std::uint32_t pair, int step, int row) const {
    return times_row_scale(pair, halves[step / 2], row);
  }
#endif
};

// An E4M3 number for each 16 columns of E2M1 codes: [pair of rows, half, row, step of the half].
struct E4m3Scales {
  static constexpr float kFactor = kSmallWeightFactor;
  static constexpr int kMaxBytes = 4 * kStripRows;
  uint2 halves;

  template <class Codes, class Source>
  __device__ static void pack(const Source& source, const Format& /*format*/, std::uint8_t* out) {
    const int row = lane_index() % 2;
    const int column = lane_index() % 4 / 2 * 32;
    out[2 * lane_index()] = source.scale_byte(row, column);
    out[2 * lane_index() + 1] = source.scale_byte(row, column + 16);
  }

  __device__ void load(const std::uint8_t* from, const Format& /*format*/) {
    halves = reinterpret_cast<const uint2*>(from)[lane_index() / 4];
  }

  // They lack their own 2^120, and then the codes' 2^126 less kFactor.
  __device__ std::uint32_t small_scales(int step) const {
    return e4m3_pair(step < 2 ? halves.x : halves.y, step % 2 == 1);
  }

  __device__ float2 widen(std::uint32_t pair, int step, int row) const {
    return widen_pair(pair, scale_of_row(small_scales(step), row) * 0x1p120F * 0x1p94F);
  }

#if MOERUN_PTX
  __device__ std::uint32_t apply(std::uint32_t pair, int step, int row) const {
    const __nv_bfloat162 exact =
        __hmul2(as_bf16_pair(small_scales(step)), __float2bfloat162_rn(0x1p120F));
    return times_row_scale(pair, bits_of_pair(__hmul2(exact, __float2bfloat162_rn(0x1p94F))), row);
  }
#endif
};

}  // namespace moerun::gpu
