// A weight format on the GPU is a decoder: a kind of codes and a kind of scales. Every product is
// templated on one, so every format has every path.
#pragma once

#include "backend/gpu/kernels/formats/tile_grids.cuh"

namespace moerun::gpu {

template <DecoderKind kKind>
struct PartsOf;

#define MOERUN_DECODER(kind, codes, ...) \
  template <>                            \
  struct PartsOf<DecoderKind::kind> {    \
    using Codes = codes;                 \
    using Scales = __VA_ARGS__;          \
  }

MOERUN_DECODER(bf16, PlainCodes<16>, NoScales<Codes>);
MOERUN_DECODER(q4, PlainCodes<4>, Bf16Affine<Codes, 1>);
MOERUN_DECODER(q8, PlainCodes<8>, Bf16Affine<Codes, 1>);
MOERUN_DECODER(affine, PlanarCodes, Bf16Affine<Codes, 2>);
MOERUN_DECODER(wide_affine, PlanarCodes, WideAffine<Codes>);
MOERUN_DECODER(mxfp4, E2m1Codes, ExponentScales<Codes>);
MOERUN_DECODER(mxfp8, E4m3Codes, ExponentScales<Codes>);
MOERUN_DECODER(nvfp4, E2m1Codes, E4m3Scales<Codes>);
MOERUN_DECODER(fp8, E4m3Codes, FloatScales<Codes>);
MOERUN_DECODER(int4, PlainCodes<4>, ZeroPoints<Codes, 1>);
MOERUN_DECODER(zero_point, PlanarCodes, ZeroPoints<Codes, 2>);
MOERUN_DECODER(q4_0, PlainCodes<4>, HalfScales<Codes, false>);
MOERUN_DECODER(q5_0, PlainCodes<5>, HalfScales<Codes, false>);
MOERUN_DECODER(q8_0, PlainCodes<8>, HalfScales<Codes, false>);
MOERUN_DECODER(q5_1, PlainCodes<5>, HalfScales<Codes, true>);
MOERUN_DECODER(iq4_nl, TableCodes, HalfScales<Codes, false>);
MOERUN_DECODER(q2_k, PlainCodes<2>, NestedAffine<Codes, 4>);
MOERUN_DECODER(q4_k, PlainCodes<4>, NestedAffine<Codes, 2>);
MOERUN_DECODER(q5_k, PlainCodes<5>, NestedAffine<Codes, 2>);
MOERUN_DECODER(q6_k, PlainCodes<6>, NestedCentred<Codes, 4>);
MOERUN_DECODER(nested_centred, PlanarCodes, NestedCentred<Codes, 4>);
MOERUN_DECODER(iq4_xs, TableCodes, NestedCentred<Codes, 2>);
MOERUN_DECODER(iq2_xs, GridCodes<Encoding::iq2_xs>, GridScales<Encoding::iq2_xs>);
MOERUN_DECODER(iq3_xxs, GridCodes<Encoding::iq3_xxs>, GridScales<Encoding::iq3_xxs>);
MOERUN_DECODER(iq3_s, GridCodes<Encoding::iq3_s>, GridScales<Encoding::iq3_s>);

#undef MOERUN_DECODER

template <DecoderKind kKind>
struct DecoderOf {
  using Codes = typename PartsOf<kKind>::Codes;
  using Scales = typename PartsOf<kKind>::Scales;

  // A lane's part of a tile, in registers.
  struct Share {
    Codes codes;
    Scales scales;
  };

  static constexpr Rounding kRounding = Scales::kRounding;
  static constexpr bool kIsTuned = facts_of(kKind).is_tuned;
  // Its scales are bf16 as they lie, and few. The vector product is then quicker by unpacking.
  static constexpr bool kUnpacksCheaply = kKind == DecoderKind::bf16 || kKind == DecoderKind::q4 ||
                                          kKind == DecoderKind::q8 || kKind == DecoderKind::mxfp4;
  static constexpr bool kHasBias = kRounding > Rounding::scaled;
  static constexpr float kFactor = kRounding == Rounding::none ? 1 : kSmallWeightFactor;
  static constexpr int kGroups = Scales::kGroups;
  static constexpr int kMaxTileBytes = Codes::kMaxBytes + Scales::kMaxBytes;
  static constexpr int kHeaderBytes = Scales::kHeaderBytes;
  static constexpr int kBundleTiles = facts_of(kKind).bundle_tiles;
  // That a lane holds at once, in about 24 registers.
  static constexpr int kLoadedTiles = !kIsTuned                           ? 1
                                      : sizeof(Codes) * kBundleTiles > 64 ? kBundleTiles / 2
                                                                          : kBundleTiles;
  static_assert(kHeaderBytes == 0 || kBundleTiles == kSpanTiles);

  // Where things lie in a strip.

  __device__ static int tile_bytes(const TileFormat& format) {
    return Codes::kIsFixed && Scales::kIsFixed ? kMaxTileBytes : format.tile_bytes;
  }
  __device__ static int bytes_of(unsigned tiles, const TileFormat& format) {
    return tiles * tile_bytes(format) + tiles / kSpanTiles * kHeaderBytes;
  }
  __device__ static int span_offset(unsigned tile, const TileFormat& format) {
    return bytes_of(tile / kSpanTiles * kSpanTiles, format);
  }
  __device__ static int tile_offset(unsigned tile, const TileFormat& format) {
    return bytes_of(tile, format) + kHeaderBytes;
  }

  // By a warp. Each tile of a span writes the same header.
  __device__ static void pack(const TileSource& source, const TileFormat& format,
                              std::uint8_t* strip, int index) {
    std::uint8_t* tile = strip + tile_offset(index, format);
    if constexpr (requires { Codes::pack(source, tile); }) {
      Codes::pack(source, tile);
    } else {
      Codes codes;
      codes.fill(source);
      codes.store(tile, format);
    }
    Scales::pack(source, format, tile + Codes::bytes(format), strip + span_offset(index, format));
  }

  // `span` is where the header is, if there is one.
  __device__ static Share load_from_span(const std::uint8_t* span, int index,
                                         const TileFormat& format) {
    const std::uint8_t* tile = span + kHeaderBytes + index * tile_bytes(format);
    Share share;
    share.codes.load(tile, format);
    share.scales.load(tile + Codes::bytes(format), span, format);
    return share;
  }

  __device__ static Share load_from(const std::uint8_t* strip, unsigned index,
                                    const TileFormat& format) {
    return load_from_span(strip + span_offset(index, format), index % kSpanTiles, format);
  }

  // The scales and the biases of a step's 16 columns, for the lane's two rows.

  __device__ static float2 scale_of_rows(const Scales& scales, int step) {
    return {scales.scale(group_of(step), 0), scales.scale(group_of(step), 1)};
  }

  __device__ static float2 bias_of_rows(const Scales& scales, const TileFormat& format, int step) {
    const int group = group_of(step);
    const float2 scale = scale_of_rows(scales, step);
    if constexpr (kRounding == Rounding::centred) {
      return {-scale.x * low_half(centres(format)), -scale.y * high_half(centres(format))};
    } else if constexpr (kRounding == Rounding::zero_point) {
      return {-scale.x * low_half(scales.zero(group, 0)),
              -scale.y * low_half(scales.zero(group, 1))};
    } else if constexpr (kHasBias) {
      return {scales.bias(group, 0), scales.bias(group, 1)};
    } else {
      return {};
    }
  }

  // In f32 and divided by kFactor, for one of the lane's rows: the step's columns 2t, 2t + 1,
  // 2t + 8 and 2t + 9.
  __device__ static float4 widen(const Share& share, const TileFormat& format, int step, int row) {
    const float2 scales = scale_of_rows(share.scales, step);
    const float2 biases = bias_of_rows(share.scales, format, step);
    const auto weight = [&](float code) {
      const float scaled = code * (row == 0 ? scales.x : scales.y);
      return kHasBias ? scaled + (row == 0 ? biases.x : biases.y) : scaled;
    };
    const std::uint32_t first = share.codes.pair(step, row);
    const std::uint32_t second = share.codes.pair(step, 2 + row);
    return {weight(low_half(first)), weight(high_half(first)), weight(low_half(second)),
            weight(high_half(second))};
  }

#if MOERUN_PTX
  // The same in bf16, as the A operand of the step.
  __device__ static void unpack(const Share& share, const TileFormat& format, int step,
                                std::uint32_t (&a)[4]) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      if constexpr (kRounding == Rounding::wide) {
        const float4 four = widen(share, format, step, r % 2);
        a[r] = r < 2 ? pack_bf16(four.x, four.y) : pack_bf16(four.z, four.w);
      } else {
        a[r] = operand(share.scales, format, share.codes.pair(step, r), step, r % 2);
      }
    }
  }
#endif

 private:
  __device__ static constexpr int group_of(int step) { return step * kGroups / kTileSteps; }

  // The middle code as Codes::pair would give it: the even row's in the low half.
  __device__ static std::uint32_t centres(const TileFormat& format) {
    return Codes::centre(format) * (Codes::pair_factor(0) | Codes::pair_factor(1) << 16);
  }

#if MOERUN_PTX
  // The compiler computes a group's numbers once for all its pairs.
  __device__ static std::uint32_t operand(const Scales& scales, const TileFormat& format,
                                          std::uint32_t pair, int step, int row) {
    constexpr std::uint32_t kNegative = 0x80008000;
    const int group = group_of(step);
    if constexpr (kRounding == Rounding::none) {
      return pair;
    } else if constexpr (kRounding == Rounding::fused) {
      const std::uint32_t both = scales.both(group, row);
      return multiply_add_pairs(pair, repeat_half(both, 0), repeat_half(both, 1));
    } else {
      const float2 exact = scale_of_rows(scales, step);
      std::uint32_t rounded = pack_bf16(exact.x, exact.y);
      if constexpr (requires { scales.rounded(group); }) {
        rounded = scales.rounded(group);
      }
      const std::uint32_t scale = repeat_half(rounded, row);
      // A scale that serves 128 columns or more takes two bf16: its error would not average out.
      const std::uint32_t rest =
          repeat_half(pack_bf16(exact.x - low_half(rounded), exact.y - high_half(rounded)), row);
      if constexpr (requires { scales.rounded(group); }) {
        return multiply_pairs(pair, scale);
      } else if constexpr (kRounding == Rounding::scaled) {
        return multiply_add_pairs(pair, scale, multiply_pairs(pair, rest));
      } else if constexpr (kRounding == Rounding::zero_point) {
        const std::uint32_t moved = add_pairs(pair, scales.zero(group, row) | kNegative);
        return multiply_add_pairs(moved, scale, multiply_pairs(moved, rest));
      } else if constexpr (kRounding == Rounding::centred) {
        const std::uint32_t biases = multiply_pairs(rounded, centres(format) | kNegative);
        return multiply_add_pairs(pair, scale, repeat_half(biases, row));
      } else {
        const float2 bias = bias_of_rows(scales, format, step);
        const std::uint32_t at_centre =
            pack_bf16(fmaf(exact.x, low_half(centres(format)), bias.x),
                      fmaf(exact.y, high_half(centres(format)), bias.y));
        return multiply_add_pairs(add_pairs(pair, repeat_half(centres(format) | kNegative, row)),
                                  scale, repeat_half(at_centre, row));
      }
    }
  }
#endif
};

// Calls `use` with a value of the decoder's type.
template <class Use>
void with_decoder(const TileFormat& format, const Use& use) {
  with_decoder_kind(format, [&](auto kind) { use(DecoderOf<decltype(kind)::value>{}); });
}

}  // namespace moerun::gpu
