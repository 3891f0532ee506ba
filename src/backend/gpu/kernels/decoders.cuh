// A weight format on the GPU is a decoder: how a lane's share of a tile is packed, and how it
// becomes bf16 operands. Every product is templated on one, so every format has every path.
//
//   kMaxTileBytes, bytes(format)   The size of a tile.
//   pack(source, format, tile)     Writes this lane's share. `source` gives code, scale and bias.
//   load(tile, format)             Reads this lane's share into a Share.
//   unpack(share, step, a)         The A operand of columns 16 step on, divided by kFactor.
//
// Register r of an operand holds two neighbouring columns of the lane's row r % 2, at 8 (r / 2).
#pragma once

#include "backend/gpu/kernels/packed_matrix.h"
#include "backend/gpu/kernels/ptx.cuh"

namespace moerun::gpu {

constexpr int kTileSteps = kTileColumns / 16;
constexpr int kWarpVectorBytes = kWarpLanes * 16;  // One 16-byte load by each lane.

// The column within a tile of one half of an operand's register.
__device__ inline int operand_column(int step, int r, int half) {
  return 16 * step + 8 * (r / 2) + 2 * (lane_index() % 4) + half;
}

// A lane's kWords of codes. Each four lie beside those of the next lane.
template <int kWords>
struct LaneWords {
  static constexpr int kTileBytes = kWords / 4 * kWarpVectorBytes;
  std::uint32_t words[kWords] = {};

  __device__ void load(const std::uint8_t* tile) {
#pragma unroll
    for (int v = 0; v < kWords / 4; ++v) {
      const uint4 four = reinterpret_cast<const uint4*>(tile)[v * kWarpLanes + lane_index()];
      words[4 * v] = four.x;
      words[4 * v + 1] = four.y;
      words[4 * v + 2] = four.z;
      words[4 * v + 3] = four.w;
    }
  }

  __device__ void store(std::uint8_t* tile) const {
#pragma unroll
    for (int v = 0; v < kWords / 4; ++v) {
      reinterpret_cast<uint4*>(tile)[v * kWarpLanes + lane_index()] =
          make_uint4(words[4 * v], words[4 * v + 1], words[4 * v + 2], words[4 * v + 3]);
    }
  }
};

// Codes of 4, 8 or 16 bits. A word's two halves serve a register's two halves, and registers follow
// one another from the lowest bits up.
template <int kBits>
struct PlainCodes : LaneWords<kBits> {
  static constexpr int kPerHalf = 16 / kBits;

  template <class Source>
  __device__ void fill(const Source& source) {
#pragma unroll
    for (int i = 0; i < 4 * kTileSteps; ++i) {
      const std::uint32_t low = source.code(i % 2, operand_column(i / 4, i % 4, 0));
      const std::uint32_t high = source.code(i % 2, operand_column(i / 4, i % 4, 1));
      this->words[i / kPerHalf] |= (low | high << 16) << (i % kPerHalf * kBits);
    }
  }

  // The two codes of a register, in the low byte of each half. Odd rows of 4-bit codes are left
  // 16 times too large, which saves a shift.
  __device__ std::uint32_t pair(int step, int r) const {
    if constexpr (kBits == 4) {
      return (this->words[step] >> (8 * (r / 2))) & (r % 2 == 0 ? 0x000f000f : 0x00f000f0);
    } else {
      return __byte_perm(this->words[2 * step + r / 2], 0, r % 2 == 0 ? 0x4240 : 0x4341);
    }
  }

  __device__ static constexpr float pair_factor(int row) { return kBits == 4 && row == 1 ? 16 : 1; }
};

__device__ inline __nv_bfloat162 as_bf16_pair(std::uint32_t bits) {
  return *reinterpret_cast<const __nv_bfloat162*>(&bits);
}

__device__ inline std::uint32_t bits_of_pair(__nv_bfloat162 pair) {
  return *reinterpret_cast<const std::uint32_t*>(&pair);
}

struct Bf16Decoder {
  using Share = PlainCodes<16>;
  static constexpr float kFactor = 1;
  static constexpr int kMaxTileBytes = Share::kTileBytes;

  __host__ __device__ static constexpr int bytes(const Format& /*format*/) { return kMaxTileBytes; }

  template <class Source>
  __device__ static void pack(const Source& source, const Format& /*format*/, std::uint8_t* tile) {
    Share share;
    share.fill(source);
    share.store(tile);
  }

  __device__ static Share load(const std::uint8_t* tile, const Format& /*format*/) {
    Share share;
    share.load(tile);
    return share;
  }

  __device__ static void unpack(const Share& share, int step, std::uint32_t (&a)[4]) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      a[r] = share.words[4 * step + r];
    }
  }
};

// Affine codes with one bf16 scale and bias for the tile. Read as bf16, a byte c is exactly
// c * 2^-133, so one mask and one multiply-add, with a single rounding, decode two weights. The
// scale cannot take the whole 2^133, so kFactor takes a part.
template <int kBits>
struct AffineDecoder {
  using Codes = PlainCodes<kBits>;
  struct Share {
    Codes codes;
    uint2 rows;  // The scale and, above it, the bias of each row.
  };
  static constexpr float kFactor = 0x1p32F;
  static constexpr int kMaxTileBytes = Codes::kTileBytes + kStripRows * 4;

  __host__ __device__ static constexpr int bytes(const Format& /*format*/) { return kMaxTileBytes; }

  template <class Source>
  __device__ static void pack(const Source& source, const Format& /*format*/, std::uint8_t* tile) {
    Codes codes;
    codes.fill(source);
    codes.store(tile);
    const int row = lane_index() % 4;
    if (row < 2) {
      const float scale = source.scale(row, 0) * (0x1p101F / Codes::pair_factor(row));
      auto* rows = reinterpret_cast<std::uint32_t*>(tile + Codes::kTileBytes);
      rows[lane_index() / 4 * 2 + row] = pack_bf16(scale, source.bias(row, 0) / kFactor);
    }
  }

  __device__ static Share load(const std::uint8_t* tile, const Format& /*format*/) {
    Share share;
    share.codes.load(tile);
    share.rows = reinterpret_cast<const uint2*>(tile + Codes::kTileBytes)[lane_index() / 4];
    return share;
  }

  __device__ static void unpack(const Share& share, int step, std::uint32_t (&a)[4]) {
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const __nv_bfloat162 row = as_bf16_pair(r % 2 == 0 ? share.rows.x : share.rows.y);
      const __nv_bfloat162 codes = as_bf16_pair(share.codes.pair(step, r));
      a[r] = bits_of_pair(__hfma2(codes, __low2bfloat162(row), __high2bfloat162(row)));
    }
  }
};

// Affine codes with any type of scale and any group. It decodes in f32, at three times the work.
template <int kBits>
struct GeneralAffineDecoder {
  using Codes = PlainCodes<kBits>;
  struct Share {
    Codes codes;
    float scales[2][2];  // [half of the tile, row]
    float biases[2][2];
  };
  static constexpr float kFactor = 1;
  static constexpr int kMaxTileBytes = tile_bytes(Format::affine(kBits, 32, FloatType::f32));

  __host__ __device__ static constexpr int bytes(const Format& format) {
    return tile_bytes(format);
  }

  // Scales and biases keep their type: [group, pair of rows, {scale, scale, bias, bias}].
  template <class Source>
  __device__ static void pack(const Source& source, const Format& format, std::uint8_t* tile) {
    Codes codes;
    codes.fill(source);
    codes.store(tile);
    const int row = lane_index() % 2;
    for (int group = 0; group < groups_in_tile(format); ++group) {
      const int column = group * format.group;
      const float value = lane_index() % 4 < 2 ? source.scale(row, column) : source.bias(row, column);
      const int index = group * kWarpLanes + lane_index();
      if (format.type == FloatType::f32) {
        reinterpret_cast<float*>(tile + Codes::kTileBytes)[index] = value;
      } else {
        reinterpret_cast<std::uint16_t*>(tile + Codes::kTileBytes)[index] =
            format.type == FloatType::f16 ? __half_as_ushort(__float2half(value)) : to_bf16(value);
      }
    }
  }

  __device__ static float4 load_four(const std::uint8_t* floats, FloatType type, int index) {
    if (type == FloatType::f32) {
      return reinterpret_cast<const float4*>(floats)[index];
    }
    const uint2 pairs = reinterpret_cast<const uint2*>(floats)[index];
    if (type == FloatType::bf16) {
      return {low_half(pairs.x), high_half(pairs.x), low_half(pairs.y), high_half(pairs.y)};
    }
    const float2 scales = __half22float2(*reinterpret_cast<const __half2*>(&pairs.x));
    const float2 biases = __half22float2(*reinterpret_cast<const __half2*>(&pairs.y));
    return {scales.x, scales.y, biases.x, biases.y};
  }

  __device__ static Share load(const std::uint8_t* tile, const Format& format) {
    Share share;
    share.codes.load(tile);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int group = format.group < kTileColumns ? half : 0;
      const int index = group * kStripRows / 2 + lane_index() / 4;
      const float4 four = load_four(tile + Codes::kTileBytes, format.type, index);
      share.scales[half][0] = four.x;
      share.scales[half][1] = four.y / Codes::pair_factor(1);
      share.biases[half][0] = four.z;
      share.biases[half][1] = four.w;
    }
    return share;
  }

  __device__ static void unpack(const Share& share, int step, std::uint32_t (&a)[4]) {
    constexpr std::uint32_t kTwoTo23 = 0x4b000000;  // Its last bit counts ones.
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const std::uint32_t pair = share.codes.pair(step, r);
      const float low = __uint_as_float(__byte_perm(pair, kTwoTo23, 0x7610)) - 0x1p23F;
      const float high = __uint_as_float(__byte_perm(pair, kTwoTo23, 0x7632)) - 0x1p23F;
      const float scale = share.scales[step / 2][r % 2];
      const float bias = share.biases[step / 2][r % 2];
      a[r] = pack_bf16(fmaf(low, scale, bias), fmaf(high, scale, bias));
    }
  }
};

// An E2M1 code with its sign in bit 15 and the rest in bits 8 to 6 is, read as bf16, its value
// times 2^-126. The eight codes of a step are spread over a word so that nine shifts and masks
// bring them all there.
struct Mxfp4Decoder {
  using Codes = LaneWords<4>;
  struct Share {
    Codes codes;
    std::uint32_t scales[2];  // For each half of the tile, both rows' as bf16.
  };
  static constexpr float kFactor = 0x1p32F;
  static constexpr int kMaxTileBytes = Codes::kTileBytes + kStripRows * 2;
  static constexpr std::uint32_t kCodeBits = 0x81c081c0;

  __host__ __device__ static constexpr int bytes(const Format& /*format*/) { return kMaxTileBytes; }

  __device__ static std::uint32_t placed(std::uint32_t code) {
    return (code & 8) << 12 | (code & 7) << 6;
  }

  template <class Source>
  __device__ static void pack(const Source& source, const Format& /*format*/, std::uint8_t* tile) {
    Codes codes;
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      std::uint32_t a[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        a[r] = placed(source.code(r % 2, operand_column(step, r, 0))) |
               placed(source.code(r % 2, operand_column(step, r, 1))) << 16;
      }
      codes.words[step] = a[0] | a[1] >> 6 | __funnelshift_l(a[2], a[2], 4) |
                          (a[3] & 0x80c080c0) >> 2 | (a[3] & 0x01000100) << 6;
    }
    codes.store(tile);
    // The exponent is raised by 126 and lowered by kFactor's 32. One that overflows gives infinity.
    const int row = lane_index() % 4 / 2;
    const int half = lane_index() % 2;
    tile[Codes::kTileBytes + lane_index()] = min(source.exponent(row, 32 * half) + 94, 255);
  }

  __device__ static Share load(const std::uint8_t* tile, const Format& /*format*/) {
    Share share;
    share.codes.load(tile);
    const auto* rows = reinterpret_cast<const std::uint32_t*>(tile + Codes::kTileBytes);
    const std::uint32_t exponents = rows[lane_index() / 4];
    share.scales[0] = (exponents << 7) & 0x7f807f80;
    share.scales[1] = (exponents >> 1) & 0x7f807f80;
    return share;
  }

  __device__ static void unpack(const Share& share, int step, std::uint32_t (&a)[4]) {
    const std::uint32_t word = share.codes.words[step];
    const std::uint32_t codes[4] = {word & kCodeBits, (word << 6) & kCodeBits,
                                    __funnelshift_r(word, word, 4) & kCodeBits,
                                    ((word << 2) & 0x80c080c0) | ((word >> 6) & 0x01000100)};
    const __nv_bfloat162 scales = as_bf16_pair(share.scales[step / 2]);
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const __nv_bfloat162 scale = r % 2 == 0 ? __low2bfloat162(scales) : __high2bfloat162(scales);
      a[r] = bits_of_pair(__hmul2(as_bf16_pair(codes[r]), scale));
    }
  }
};

// Calls `use` with a value of the decoder's type. This is the list of instantiations.
template <class Use>
void with_decoder(const Format& format, const Use& use) {
  if (format.encoding == Encoding::floats) {
    use(Bf16Decoder{});
  } else if (format.encoding == Encoding::mxfp4) {
    use(Mxfp4Decoder{});
  } else if (format.type == FloatType::bf16 && format.group >= kTileColumns) {
    format.bits == 4 ? use(AffineDecoder<4>{}) : use(AffineDecoder<8>{});
  } else {
    format.bits == 4 ? use(GeneralAffineDecoder<4>{}) : use(GeneralAffineDecoder<8>{});
  }
}

}  // namespace moerun::gpu
