// The one layout of weights on the GPU, which decode and prefill both read.
//
// A matrix is cut into strips of 16 rows, and a strip into tiles of 64 columns, stored one after
// another. A tile holds its codes in the order of the tensor cores' A operand, and then its scales.
// Lane 4g + t of a warp owns rows 2g and 2g + 1 of the strip, and in each step of 16 columns the
// columns 2t, 2t + 1, 2t + 8 and 2t + 9. tile_codes.cuh and tile_scales.cuh have the bits.
#pragma once

#include <cstdint>
#include <iterator>
#include <type_traits>
#include <utility>

#include "checkpoint/format.h"

namespace moerun::gpu {

using Bf16 = std::uint16_t;

constexpr int kStripRows = 16;
constexpr int kTileColumns = 64;

// Tensor cores multiply bf16, so f16 and f32 matrices are rounded once, as they are packed, rather
// than at each use. The result is the same.
constexpr Format packed_format(const Format& stored) {
  return stored.encoding == Encoding::floats ? Format::floats(FloatType::bf16) : stored;
}

// A group wider than a tile repeats its scale in each. Kernels call this, so it does not divide.
MOERUN_HOST_DEVICE constexpr int groups_in_tile(const Format& format) {
  if (format.group >= kTileColumns) {
    return 1;
  }
  return format.group == 0 ? 0 : format.group == kTileColumns / 2 ? 2 : 4;
}

MOERUN_HOST_DEVICE constexpr int tile_bytes(const Format& format) {
  const int group_bytes = format.encoding == Encoding::affine ? 2 * bytes_of(format.type) : 1;
  return kStripRows * (kTileColumns / 8 * format.bits + groups_in_tile(format) * group_bytes);
}

// The decoders that kernels are compiled for. decoders.cuh says what each is made of.
enum class DecoderKind : std::uint8_t { bf16, q4, q8, affine, wide_affine, mxfp4, mxfp8, nvfp4 };

struct DecoderFacts {
  int bundle_tiles;  // That a warp loads at once: at most 24 registers of a lane, and about 2 KB.
  bool is_tuned;     // It serves one size of tile, and gets more shapes of the tiled product.
};

// By DecoderKind.
constexpr DecoderFacts kDecoderFacts[] = {{1, true},  {4, true}, {2, true},  {2, false},
                                          {1, false}, {4, true}, {2, false}, {4, false}};

constexpr DecoderFacts facts_of(DecoderKind kind) {
  return kDecoderFacts[static_cast<int>(kind)];
}

// Throws an Error if no decoder reads the format.
DecoderKind decoder_for(const Format& format);

// Calls `use` with the format's DecoderKind as a constant.
template <class Use>
void with_decoder_kind(const Format& format, const Use& use) {
  const int wanted = static_cast<int>(decoder_for(format));
  [&]<int... kKinds>(std::integer_sequence<int, kKinds...>) {
    ((wanted == kKinds ? use(std::integral_constant<DecoderKind, DecoderKind{kKinds}>{}) : void()),
     ...);
  }(std::make_integer_sequence<int, std::size(kDecoderFacts)>{});
}

// A stack of matrices on the device. Rows and columns are padded with zeros.
struct PackedMatrix {
  const std::uint8_t* tiles = nullptr;  // [experts, strips, strip_tiles]
  const float* bias = nullptr;          // [experts, rows()], or null.
  Format format;
  int strips = 0;
  int strip_tiles = 0;

  [[nodiscard]] MOERUN_HOST_DEVICE int rows() const { return strips * kStripRows; }
  [[nodiscard]] MOERUN_HOST_DEVICE int columns() const { return strip_tiles * kTileColumns; }

  // Counts strips through the whole stack.
  [[nodiscard]] MOERUN_HOST_DEVICE std::int64_t strip_index(int expert, int strip) const {
    return static_cast<std::int64_t>(expert) * strips + strip;
  }
};

}  // namespace moerun::gpu
