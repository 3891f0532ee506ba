// The formats whose weights are signed rows of a grid. A tile keeps each row's stored bytes, which
// all four lanes of the row load. Each lane looks up its own two of every eight weights.
#pragma once

#include "backend/gpu/kernels/formats/tile_scales.cuh"
#include "checkpoint/grid_tables.h"

namespace moerun::gpu {

// A grid as pairs of codes: [rows, kWidth / 2].
template <int kRows, int kWidth>
struct GridPairs {
  template <class Source>
  constexpr explicit GridPairs(const Source& grid) {
    for (int i = 0; i < kRows * kWidth; ++i) {
      at[i / 2] |= static_cast<std::uint32_t>(grid.at(i / kWidth, i % kWidth)) << (i % 2 * 16);
    }
  }
  std::uint32_t at[kRows * kWidth / 2] = {};
};

static __device__ const GridPairs<512, 8> kIq2XsPairs(kIq2XsGrid);
static __device__ const GridPairs<256, 4> kIq3XxsPairs(kIq3XxsGrid);
static __device__ const GridPairs<512, 4> kIq3SPairs(kIq3SGrid);

// In a tile: 16 bytes of each row's codes; for 3 bits, their other 8; and then their scales, two
// bytes of each row and for IQ3_S a third.
template <Encoding kEncoding>
struct GridCodes {
  static constexpr int kBits = kEncoding == Encoding::iq2_xs ? 2 : 3;
  static constexpr int kMaxBytes = kStripRows * 8 * kBits;
  static constexpr int kExponent = kIntegerExponent;
  static constexpr bool kIsFixed = true;
  static constexpr int kSignsOffset = kStripRows * 16;

  Words<4> rows[2];
  RowPairWords<4> signs;  // [row, half of the tile], for 3 bits.
  RowPairWords<1> ninth_bits;

  __device__ static constexpr int bytes(const TileFormat& /*format*/) { return kMaxBytes; }
  __device__ static constexpr int pair_factor(int /*row*/) { return 1; }

  __device__ static void pack(const TileSource& source, std::uint8_t* tile) {
    RowPairWords<8>::pack(tile, [&](int i) { return source.code_byte(i / 16, i % 16); });
    if constexpr (kBits == 3) {
      RowPairWords<4>::pack(tile + kSignsOffset,
                            [&](int i) { return source.code_byte(i / 8, 16 + i % 8); });
    }
  }

  __device__ void load(const std::uint8_t* tile, const TileFormat& /*format*/) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      rows[row] = reinterpret_cast<const Words<4>*>(tile)[lane_index() / 4 * 2 + row];
    }
    if constexpr (kBits == 3) {
      signs.load(tile + kSignsOffset);
    }
    if constexpr (kEncoding == Encoding::iq3_s) {
      ninth_bits.load(tile + kMaxBytes);
    }
  }

  __device__ std::uint32_t pair(int step, int r) const {
    const int t = lane_index() % 4;
    const int row = r % 2;
    const int octet = 2 * step + r / 2;
    const std::uint32_t entry = rows[row].at[step] >> (octet % 2 * 16) & 0xffff;
    const std::uint32_t low_bits = entry >> (t / 2 * 8) & 255;  // Of a row of four weights.
    if constexpr (kEncoding == Encoding::iq2_xs) {
      return with_signs(kIq2XsPairs.at[(entry & 511) * 4 + t], with_parity(entry >> 9));
    } else if constexpr (kEncoding == Encoding::iq3_xxs) {
      const std::uint32_t seven = signs.words.at[2 * row + octet / 4] >> (octet % 4 * 7) & 127;
      return with_signs(kIq3XxsPairs.at[low_bits * 2 + t % 2], with_parity(seven));
    } else {
      const std::uint32_t ninth = ninth_bits.words.at[0] >> (16 * row + 2 * octet + t / 2) & 1;
      return with_signs(kIq3SPairs.at[(low_bits | ninth << 8) * 2 + t % 2],
                        signs.byte(8 * row + octet));
    }
  }

 private:
  // The eighth sign makes the count of negative weights even.
  __device__ static std::uint32_t with_parity(std::uint32_t seven) {
    return seven | __popc(seven) << 7;
  }

  // The product moves the lane's first sign to bit 15, and its second to bit 31.
  __device__ static std::uint32_t with_signs(std::uint32_t magnitudes, std::uint32_t eight) {
    return magnitudes | ((eight >> (lane_index() % 4 * 2) & 3) * 0x40008000U & 0x80008000U);
  }
};

template <Encoding kEncoding>
constexpr int kGridScaleBytes = kEncoding == Encoding::iq3_xxs ? 0 : GridCodes<kEncoding>::kBits;

// A group's scale is an odd multiple of a part of the header's d.
template <Encoding kEncoding>
struct GridScales : ScalesOf<Rounding::scaled, kEncoding == Encoding::iq2_xs ? 4 : 2,
                             kStripRows * kGridScaleBytes<kEncoding>, RowPairWords<1>::kBytes> {
  using Codes = GridCodes<kEncoding>;
  std::uint32_t nibbles[2];  // Of each row, from the lowest.
  SpanHeader<Codes, 1> span;

  __device__ static void pack(const TileSource& source, const TileFormat& /*format*/,
                              std::uint8_t* to, std::uint8_t* header) {
    if constexpr (kEncoding != Encoding::iq3_xxs) {
      RowPairWords<1>::pack(to, [&](int i) { return source.scale_byte(i / 2, 0, i % 2); });
    }
    if (kEncoding == Encoding::iq3_s && lane_index() % 4 < 2) {
      const int row = lane_index() % 2;
      to[RowPairWords<1>::kBytes + lane_index() / 4 * 2 + row] = source.scale_byte(row, 0, 2);
    }
    decltype(span)::pack(source, header);
  }

  __device__ void load(const std::uint8_t* from, const std::uint8_t* header, const TileFormat&) {
    span.load(header);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int own = lane_index() / 4 * 2 + row;
      if constexpr (kEncoding == Encoding::iq2_xs) {
        nibbles[row] = reinterpret_cast<const std::uint16_t*>(from)[own];
      } else if constexpr (kEncoding == Encoding::iq3_xxs) {
        const std::uint8_t* signs = from - Codes::kMaxBytes + Codes::kSignsOffset;
        const uint2 halves = reinterpret_cast<const uint2*>(signs)[own];
        nibbles[row] = halves.x >> 28 | halves.y >> 28 << 4;
      } else {
        nibbles[row] = from[RowPairWords<1>::kBytes + own];
      }
    }
  }

  __device__ float scale(int group, int row) const {
    constexpr float kPart = kEncoding == Encoding::iq2_xs    ? 0.125F
                            : kEncoding == Encoding::iq3_xxs ? 0.25F
                                                             : 1;
    return span.unit(row) * kPart * static_cast<float>(1 + 2 * (nibbles[row] >> (4 * group) & 15));
  }
};

}  // namespace moerun::gpu
