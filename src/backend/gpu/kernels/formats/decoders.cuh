// A weight format on the GPU is a decoder: a kind of codes and a kind of scales. Every product is
// templated on one, so every format has every path.
#pragma once

#include <type_traits>

#include "backend/gpu/kernels/formats/tile_scales.cuh"

namespace moerun::gpu {

template <DecoderKind kKind>
struct PartsOf;

template <class CodesType, class ScalesType>
struct Parts {
  using Codes = CodesType;
  using Scales = ScalesType;
};

// clang-format off
template <> struct PartsOf<DecoderKind::bf16> : Parts<PlainCodes<16>, NoScales> {};
template <> struct PartsOf<DecoderKind::q4> : Parts<PlainCodes<4>, Bf16Affine<1>> {};
template <> struct PartsOf<DecoderKind::q8> : Parts<PlainCodes<8>, Bf16Affine<1>> {};
template <> struct PartsOf<DecoderKind::affine> : Parts<PlanarCodes, Bf16Affine<2>> {};
template <> struct PartsOf<DecoderKind::wide_affine> : Parts<PlanarCodes, WideAffine> {};
template <> struct PartsOf<DecoderKind::mxfp4> : Parts<E2m1Codes, ExponentScales> {};
template <> struct PartsOf<DecoderKind::mxfp8> : Parts<E4m3Codes, ExponentScales> {};
template <> struct PartsOf<DecoderKind::nvfp4> : Parts<E2m1Codes, E4m3Scales> {};
// clang-format on

template <DecoderKind kKind>
struct DecoderOf {
  using Codes = typename PartsOf<kKind>::Codes;
  using Scales = typename PartsOf<kKind>::Scales;
  static constexpr bool kIsTuned = facts_of(kKind).is_tuned;
  static constexpr int kBundleTiles = facts_of(kKind).bundle_tiles;
  static constexpr float kFactor = Scales::kFactor;
  static constexpr int kMaxTileBytes = Codes::kMaxBytes + Scales::kMaxBytes;

  // A lane's part of a tile, in registers.
  struct Share {
    Codes codes;
    [[no_unique_address]] Scales scales;
  };

  __host__ __device__ static constexpr int bytes(const Format& format) {
    return std::is_same_v<Codes, PlanarCodes> ? tile_bytes(format) : kMaxTileBytes;
  }

  // `source` gives the code, scale and bias of any column of the lane's two rows.
  template <class Source>
  __device__ static void pack(const Source& source, const Format& format, std::uint8_t* tile) {
    Codes codes;
    codes.fill(source);
    codes.store(tile, format);
    Scales::template pack<Codes>(source, format, tile + Codes::bytes(format));
  }

  __device__ static Share load(const std::uint8_t* tile, const Format& format) {
    Share share;
    share.codes.load(tile, format);
    share.scales.load(tile + Codes::bytes(format), format);
    return share;
  }

  // The A operand of the 16 columns of a step, divided by kFactor.
  __device__ static void unpack(const Share& share, int step, std::uint32_t (&a)[4]) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      a[r] = share.scales.apply(share.codes.pair(step, r), step, r % 2);
    }
  }

  // The same in f32, for one of the lane's rows: the step's columns 2t, 2t + 1, 2t + 8 and 2t + 9.
  __device__ static float4 widen(const Share& share, int step, int row) {
    const float2 first = share.scales.widen(share.codes.pair(step, row), step, row);
    const float2 second = share.scales.widen(share.codes.pair(step, 2 + row), step, row);
    return {first.x, first.y, second.x, second.y};
  }
};

// Calls `use` with a value of the decoder's type.
template <class Use>
void with_decoder(const Format& format, const Use& use) {
  with_decoder_kind(format, [&](auto kind) { use(DecoderOf<decltype(kind)::value>{}); });
}

}  // namespace moerun::gpu
