// The one layout of weights on the GPU, which decode and prefill both read.
//
// A matrix is cut into strips of 16 rows, and a strip into tiles of 64 columns, stored one after
// another. A tile holds its codes in the order of the tensor cores' A operand, and then its scales.
// Lane 4g + t of a warp owns rows 2g and 2g + 1 of the strip, and in each step of 16 columns the
// columns 2t, 2t + 1, 2t + 8 and 2t + 9. In a format with headers, one goes before each four tiles.
// tile_codes.cuh and tile_scales.cuh have the bits.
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
constexpr int kSpanTiles = kSpanColumns / kTileColumns;

// The decoders that kernels are compiled for. decoders.cuh says what each is made of.
// clang-format off
enum class DecoderKind : std::uint8_t {
  bf16, q4, q8, affine, wide_affine, mxfp4, mxfp8, nvfp4, fp8, int4, zero_point,
  q4_0, q5_0, q8_0, q5_1, iq4_nl,
  q2_k, q4_k, q5_k, q6_k, nested_centred, iq4_xs, iq2_xs, iq3_xxs, iq3_s,
};

struct DecoderFacts {
  int bundle_tiles;  // That a warp copies at once: about 2 KB, or else a header's four.
  bool is_tuned;     // It gets more shapes of the products.
};

// By DecoderKind.
constexpr DecoderFacts kDecoderFacts[] = {
  {1, true}, {4, true}, {2, true}, {2, false}, {2, false}, {4, true}, {2, false}, {4, true},
  {2, true}, {4, true}, {2, false},
  {4, true}, {4, true}, {2, true}, {4, true}, {4, true},
  {4, false}, {4, true}, {4, true}, {4, true}, {4, false}, {4, true}, {4, false}, {4, false},
  {4, false},
};
// clang-format on
static_assert(std::size(kDecoderFacts) == static_cast<int>(DecoderKind::iq3_s) + 1);

constexpr DecoderFacts facts_of(DecoderKind kind) {
  return kDecoderFacts[static_cast<int>(kind)];
}

// How a stored format lies in tiles.
struct TileFormat {
  DecoderKind decoder = DecoderKind::bf16;
  int bits = 0;                      // Of a code.
  int groups = 0;                    // In a tile. A wider group repeats its scale in each.
  FloatType type = FloatType::bf16;  // Of scales that are floats.
  int tile_bytes = 0;
  int header_bytes = 0;
  bool has_row_scales = false;

  bool operator==(const TileFormat&) const = default;

  // Of so many tiles from the start of a span, with their headers.
  [[nodiscard]] MOERUN_HOST_DEVICE constexpr int bytes_of(int tiles) const {
    return tiles * tile_bytes + tiles / kSpanTiles * header_bytes;
  }
};

// Tensor cores multiply bf16, so f16 and f32 matrices are rounded once, as they are packed, rather
// than at each use. Every other format keeps its values exactly.
TileFormat tile_format(const Format& stored);

// Calls `use` with the format's DecoderKind as a constant.
template <class Use>
void with_decoder_kind(const TileFormat& format, const Use& use) {
  const int wanted = static_cast<int>(format.decoder);
  [&]<int... kKinds>(std::integer_sequence<int, kKinds...>) {
    ((wanted == kKinds ? use(std::integral_constant<DecoderKind, DecoderKind{kKinds}>{}) : void()),
     ...);
  }(std::make_integer_sequence<int, std::size(kDecoderFacts)>{});
}

// A stack of matrices on the device. Rows and columns are padded with zeros.
struct PackedMatrix {
  const std::uint8_t* tiles = nullptr;  // [experts, strips, strip_tiles], unless they have places.
  // [experts], for experts that come and go: where each one's matrices are in this step. A kernel
  // writes both, so they count as its output.
  const std::uint8_t* const* places = nullptr;
  int place_offset = 0;               // Of this matrix, in bytes.
  const float* bias = nullptr;        // [experts, rows()], or null.
  const float* row_scales = nullptr;  // Likewise. They multiply the sums.
  TileFormat format;
  int strips = 0;
  int strip_tiles = 0;
  int strip_bytes = 0;

  [[nodiscard]] MOERUN_HOST_DEVICE int rows() const { return strips * kStripRows; }
  [[nodiscard]] MOERUN_HOST_DEVICE int columns() const { return strip_tiles * kTileColumns; }
  [[nodiscard]] std::int64_t expert_bytes() const { return std::int64_t{strips} * strip_bytes; }

  // Counts strips through the whole stack.
  [[nodiscard]] MOERUN_HOST_DEVICE int strip_index(int expert, int strip) const {
    return expert * strips + strip;
  }

  [[nodiscard]] MOERUN_HOST_DEVICE const std::uint8_t* resident_strip(int expert, int strip) const {
    return tiles + std::int64_t{strip_index(expert, strip)} * strip_bytes;
  }
  [[nodiscard]] MOERUN_HOST_DEVICE const std::uint8_t* placed_strip(int expert, int strip) const {
    return places[expert] + place_offset + strip * strip_bytes;
  }
  [[nodiscard]] MOERUN_HOST_DEVICE const std::uint8_t* strip_at(int expert, int strip) const {
    return places == nullptr ? resident_strip(expert, strip) : placed_strip(expert, strip);
  }
};

// Where the strips of some stored matrix lie within a packed stack. Columns past a strip's end, and
// strips past an expert's, continue in the next expert.
struct PackedPlace {
  std::uint8_t* tiles = nullptr;
  int first_expert = 0;  // That `tiles` holds.
  float* row_scales = nullptr;
  std::int64_t expert_stride = 0;  // Of `tiles`.
  TileFormat format;
  int expert_strips = 0;
  int strip_tiles = 0;
  int first_strip = 0;
  int strips = 0;
};

}  // namespace moerun::gpu
