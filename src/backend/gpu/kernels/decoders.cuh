// A weight format on the GPU is a decoder: a kind of codes and a kind of scales. Every product is
// templated on one, so every format has every path.
#pragma once

#include <type_traits>

#include "backend/gpu/kernels/tile_scales.cuh"

namespace moerun::gpu {

// A tuned decoder serves one size of tile, and gets more shapes of the tiled product.
template <class Codes, class Scales, bool kTuned>
struct DecoderOf {
  static constexpr bool kIsTuned = kTuned;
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

// A chunk of any format takes at most 24 registers of a lane, and about 2 KB.
template <class Decoder>
constexpr int kChunkTiles = 24 * 4 / sizeof(typename Decoder::Share);

// Calls `use` with a value of the decoder's type. This is the list of instantiations.
template <class Use>
void with_decoder(const Format& format, const Use& use) {
  const bool fills_tiles = format.group >= kTileColumns;
  if (format.encoding == Encoding::floats) {
    use(DecoderOf<PlainCodes<16>, NoScales, true>{});
  } else if (format.encoding == Encoding::mxfp4) {
    use(DecoderOf<E2m1Codes, ExponentScales, true>{});
  } else if (format.encoding == Encoding::mxfp8) {
    use(DecoderOf<E4m3Codes, ExponentScales, false>{});
  } else if (format.encoding == Encoding::nvfp4) {
    use(DecoderOf<E2m1Codes, E4m3Scales, false>{});
  } else if (format.type != FloatType::bf16) {
    use(DecoderOf<PlanarCodes, WideAffine, false>{});
  } else if (format.bits == 4 && fills_tiles) {
    use(DecoderOf<PlainCodes<4>, Bf16Affine<1>, true>{});
  } else if (format.bits == 8 && fills_tiles) {
    use(DecoderOf<PlainCodes<8>, Bf16Affine<1>, true>{});
  } else {
    use(DecoderOf<PlanarCodes, Bf16Affine<2>, false>{});
  }
}

}  // namespace moerun::gpu
