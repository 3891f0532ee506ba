// How the scales that follow a tile's codes are stored. A weight is kFactor times
// (a half of Codes::pair) * scale + bias. Codes arrive as very small numbers, and a scale cannot
// take the whole power of two that corrects that, so the factor is left for the sums.
#pragma once

#include "backend/gpu/kernels/common/pairs.cuh"
#include "backend/gpu/kernels/formats/tile_codes.cuh"

namespace moerun::gpu {

constexpr int kFactorExponent = 32;
constexpr float kSmallWeightFactor = 0x1p32F;

constexpr float power_of_two(int exponent) {
  return exponent == 0  ? 1
         : exponent > 0 ? 2 * power_of_two(exponent - 1)
                        : power_of_two(exponent + 1) / 2;
}

// What turns a stored scale into that of a row's pairs.
template <class Codes>
__device__ constexpr float pair_unit(int row) {
  constexpr float kUnit = power_of_two(-Codes::kExponent - kFactorExponent);
  return row == 0 ? kUnit / Codes::pair_factor(0) : kUnit / Codes::pair_factor(1);
}

// How the bf16 operands of tensor cores are made from a pair of codes.
enum class Rounding : std::uint8_t {
  none,       // The pair is the operand.
  scaled,     // Times the scale.
  centred,    // The bias is a power of two times the scale, so one multiply-add is exact enough.
  fused,      // The scale and the bias are bf16 as they are.
  recentred,  // The codes' centre is taken off first, which halves what the scale's rounding costs.
  zero_point,  // The zero is taken off exactly, and then it is scaled.
  wide,        // In f32, at three times the work.
};

// Some words for each pair of a strip's rows, which the four lanes of that pair all load.
template <int kWords>
struct RowPairWords {
  static constexpr int kBytes = kWords * 4 * kStripRows / 2;
  Words<kWords> words;

  __device__ void load(const std::uint8_t* from) {
    words = reinterpret_cast<const Words<kWords>*>(from)[lane_index() / 4];
  }

  // `byte_at` gives each of its bytes.
  template <class ByteAt>
  __device__ static void pack(std::uint8_t* to, const ByteAt& byte_at) {
    for (int i = lane_index() % 4; i < 4 * kWords; i += 4) {
      to[lane_index() / 4 * 4 * kWords + i] = byte_at(i);
    }
  }

  __device__ std::uint8_t byte(int i) const { return words.at[i / 4] >> (i % 4 * 8); }
  __device__ float f16(int i) const { return f16_value(words.at[i / 2] >> (i % 2 * 16)); }
  __device__ float bf16(int i) const {
    return i % 2 == 0 ? low_half(words.at[i / 2]) : high_half(words.at[i / 2]);
  }
};

// Each kind has pack(source, format, scales, header) and load(scales, header, format); and
// scale(group, row) with, if its Rounding needs it, bias(group, row) or zero(group, row).
template <Rounding kHow, int kMostGroups, int kMostBytes, int kBytesOfHeader = 0>
struct ScalesOf {
  static constexpr Rounding kRounding = kHow;
  static constexpr int kGroups = kMostGroups;
  static constexpr int kMaxBytes = kMostBytes;
  static constexpr int kHeaderBytes = kBytesOfHeader;
  static constexpr bool kIsFixed = true;  // Whether all its formats have that many bytes.
};

template <class Codes>
struct NoScales : ScalesOf<Rounding::none, 1, 0> {
  __device__ static void pack(const TileSource&, const TileFormat&, std::uint8_t*, std::uint8_t*) {}
  __device__ void load(const std::uint8_t*, const std::uint8_t*, const TileFormat&) {}
  __device__ float scale(int /*group*/, int /*row*/) const { return 1; }
};

// A word for each row of each of the format's groups, which `Kind::word` makes.
template <class Kind, int kMostGroups>
struct GroupWords {
  static constexpr int kBytes = kMostGroups * RowPairWords<2>::kBytes;
  RowPairWords<2> groups[kMostGroups];

  __device__ static void pack(const TileSource& source, const TileFormat& format, std::uint8_t* to,
                              std::uint8_t* /*header*/) {
    for (int group = 0; group < format.groups; ++group) {
      RowPairWords<2>::pack(to + group * RowPairWords<2>::kBytes, [&](int i) {
        return Kind::word(source, i / 4, group * source.format.group) >> (i % 4 * 8);
      });
    }
  }

  __device__ void load(const std::uint8_t* from, const std::uint8_t* /*header*/,
                       const TileFormat& format) {
#pragma unroll
    for (int group = 0; group < kMostGroups; ++group) {
      groups[group].load(from + (group < format.groups ? group : 0) * RowPairWords<2>::kBytes);
    }
  }
};

// Affine, in bf16: the scale and, above it, the bias, both ready for use.
template <class Codes, int kMostGroups>
struct Bf16Affine : ScalesOf<Rounding::fused, kMostGroups, kMostGroups * kStripRows * 4>,
                    GroupWords<Bf16Affine<Codes, kMostGroups>, kMostGroups> {
  static constexpr bool kIsFixed = kMostGroups == 1;

  __device__ static std::uint32_t word(const TileSource& source, int row, int column) {
    return pack_bf16(source.scale(row, column) * pair_unit<Codes>(row),
                     source.bias(row, column) / kSmallWeightFactor);
  }

  __device__ std::uint32_t both(int group, int row) const {
    return this->groups[group].words.at[row];
  }
  __device__ float scale(int group, int row) const { return low_half(both(group, row)); }
  __device__ float bias(int group, int row) const { return high_half(both(group, row)); }
};

// A scale in f16 or bf16 and, above it, a zero.
template <class Codes, int kMostGroups>
struct ZeroPoints : ScalesOf<Rounding::zero_point, kMostGroups, kMostGroups * kStripRows * 4>,
                    GroupWords<ZeroPoints<Codes, kMostGroups>, kMostGroups> {
  static constexpr bool kIsFixed = kMostGroups == 1;
  bool is_f16;

  __device__ static std::uint32_t word(const TileSource& source, int row, int column) {
    return source.scale_byte(row, column) | source.scale_byte(row, column, 1) << 8 |
           source.zero(row, column) * Codes::pair_factor(row) << 16;
  }

  __device__ void load(const std::uint8_t* from, const std::uint8_t* header,
                       const TileFormat& format) {
    GroupWords<ZeroPoints, kMostGroups>::load(from, header, format);
    is_f16 = format.type == FloatType::f16;
  }

  __device__ float scale(int group, int row) const {
    const RowPairWords<2>& own = this->groups[group];
    return (is_f16 ? own.f16(2 * row) : own.bf16(2 * row)) * pair_unit<Codes>(row);
  }
  // As Codes::pair would give it.
  __device__ std::uint32_t zero(int group, int row) const {
    return __byte_perm(this->groups[group].words.at[row], 0, 0x3232);
  }
};

// A scale in f32, with no bias.
template <class Codes>
struct FloatScales : ScalesOf<Rounding::scaled, 2, 2 * kStripRows * 4>,
                     GroupWords<FloatScales<Codes>, 2> {
  static constexpr bool kIsFixed = false;

  __device__ static std::uint32_t word(const TileSource& source, int row, int column) {
    return __float_as_uint(source.scale(row, column) * pair_unit<Codes>(row));
  }
  __device__ float scale(int group, int row) const {
    return __uint_as_float(this->groups[group].words.at[row]);
  }
};

// Affine, in f16 or f32, which keep their type: [group, pair of rows, {scale, scale, bias, bias}].
template <class Codes>
struct WideAffine : ScalesOf<Rounding::wide, 2, 2 * kStripRows * 8> {
  static constexpr bool kIsFixed = false;
  float4 halves[2];

  __device__ static void pack(const TileSource& source, const TileFormat& format, std::uint8_t* out,
                              std::uint8_t* /*header*/) {
    const int row = lane_index() % 2;
    for (int group = 0; group < format.groups; ++group) {
      const int column = group * source.format.group;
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

  __device__ void load(const std::uint8_t* from, const std::uint8_t* /*header*/,
                       const TileFormat& format) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int index = (half < format.groups ? half : 0) * kStripRows / 2 + lane_index() / 4;
      if (format.type == FloatType::f32) {
        halves[half] = reinterpret_cast<const float4*>(from)[index];
      } else {
        const uint2 pairs = reinterpret_cast<const uint2*>(from)[index];
        halves[half] = {f16_value(pairs.x), f16_value(pairs.x >> 16), f16_value(pairs.y),
                        f16_value(pairs.y >> 16)};
      }
    }
  }

  __device__ float scale(int group, int row) const {
    return (row == 0 ? halves[group].x : halves[group].y) * pair_unit<Codes>(row);
  }
  __device__ float bias(int group, int row) const {
    return (row == 0 ? halves[group].z : halves[group].w) / kSmallWeightFactor;
  }
};

// An f16 scale for each 32 columns, and then perhaps an f16 bias: [scale or bias, group, row].
template <class Codes, bool kBiased>
struct HalfScales : ScalesOf<kBiased ? Rounding::recentred : Rounding::centred, 2,
                             RowPairWords<kBiased ? 4 : 2>::kBytes> {
  RowPairWords<kBiased ? 4 : 2> halves;

  __device__ static void pack(const TileSource& source, const TileFormat& /*format*/,
                              std::uint8_t* to, std::uint8_t* /*header*/) {
    decltype(halves)::pack(to, [&](int i) {
      const int row = i / 2 % 2;
      const int column = i / 4 % 2 * 32;
      return i < 8 ? source.scale_byte(row, column, i % 2) : source.bias_byte(row, column, i % 2);
    });
  }

  __device__ void load(const std::uint8_t* from, const std::uint8_t*, const TileFormat&) {
    halves.load(from);
  }

  __device__ float scale(int group, int row) const {
    return halves.f16(2 * group + row) * pair_unit<Codes>(row);
  }
  __device__ float bias(int group, int row) const {
    return halves.f16(4 + 2 * group + row) / kSmallWeightFactor;
  }
};

// A header's f16 numbers: [d or m, row].
template <class Codes, int kNumbers>
struct SpanHeader : RowPairWords<kNumbers> {
  __device__ static void pack(const TileSource& source, std::uint8_t* to) {
    RowPairWords<kNumbers>::pack(
        to, [&](int i) { return source.header_byte(i / 2 % 2, i / 4 * 2 + i % 2); });
  }

  __device__ float unit(int row) const { return this->f16(row) * pair_unit<Codes>(row); }
  __device__ float bias_unit(int row) const { return this->f16(2 + row) / -kSmallWeightFactor; }
};

// Bytes under a header: [scale or bias, group, row]. With four groups, nibbles: [group, row].
template <class Codes, int kCount>
struct NestedAffine
    : ScalesOf<Rounding::recentred, kCount, RowPairWords<2>::kBytes, RowPairWords<2>::kBytes> {
  RowPairWords<2> bytes;
  SpanHeader<Codes, 2> span;

  __device__ static void pack(const TileSource& source, const TileFormat& /*format*/,
                              std::uint8_t* to, std::uint8_t* header) {
    RowPairWords<2>::pack(to, [&](int i) {
      const int column = i / 2 % kCount * (kTileColumns / kCount);
      return i < 2 * kCount ? source.scale_byte(i % 2, column) : source.bias_byte(i % 2, column);
    });
    decltype(span)::pack(source, header);
  }

  __device__ void load(const std::uint8_t* from, const std::uint8_t* header, const TileFormat&) {
    bytes.load(from);
    span.load(header);
  }

  __device__ float scale(int group, int row) const {
    const std::uint8_t own = bytes.byte(2 * group + row);
    return span.unit(row) * static_cast<float>(kCount == 4 ? own & 15 : own);
  }
  __device__ float bias(int group, int row) const {
    const int own =
        kCount == 4 ? bytes.byte(2 * group + row) >> 4 : bytes.byte(4 + 2 * group + row);
    return span.bias_unit(row) * static_cast<float>(own);
  }
};

// Signed bytes under a header: [group, row].
template <class Codes, int kCount>
struct NestedCentred : ScalesOf<Rounding::centred, kCount, RowPairWords<kCount / 2>::kBytes,
                                RowPairWords<1>::kBytes> {
  RowPairWords<kCount / 2> bytes;
  SpanHeader<Codes, 1> span;

  __device__ static void pack(const TileSource& source, const TileFormat& /*format*/,
                              std::uint8_t* to, std::uint8_t* header) {
    decltype(bytes)::pack(
        to, [&](int i) { return source.scale_byte(i % 2, i / 2 * (kTileColumns / kCount)); });
    decltype(span)::pack(source, header);
  }

  __device__ void load(const std::uint8_t* from, const std::uint8_t* header, const TileFormat&) {
    bytes.load(from);
    span.load(header);
  }

  __device__ float scale(int group, int row) const {
    return span.unit(row) * static_cast<std::int8_t>(bytes.byte(2 * group + row));
  }
};

// A power of two for each 32 columns, with the codes' own in it: [row, group].
template <class Codes>
struct ExponentScales : ScalesOf<Rounding::scaled, 2, RowPairWords<1>::kBytes> {
  RowPairWords<1> bytes;

  // An exponent that overflows gives infinity.
  __device__ static void pack(const TileSource& source, const TileFormat& /*format*/,
                              std::uint8_t* to, std::uint8_t* /*header*/) {
    RowPairWords<1>::pack(to, [&](int i) {
      const int exponent = static_cast<int>(source.scale_byte(i / 2, i % 2 * 32));
      return min(exponent - Codes::kExponent - kFactorExponent, 255);
    });
  }

  __device__ void load(const std::uint8_t* from, const std::uint8_t*, const TileFormat&) {
    bytes.load(from);
  }

  // The even row's in the low half.
  __device__ std::uint32_t rounded(int group) const {
    return (group == 0 ? bytes.words.at[0] << 7 : bytes.words.at[0] >> 1) & 0x7f807f80;
  }
  __device__ float scale(int group, int row) const {
    return row == 0 ? low_half(rounded(group)) : high_half(rounded(group));
  }
};

// An E4M3 number for each 16 columns: [half of the tile, row, group of the half].
template <class Codes>
struct E4m3Scales : ScalesOf<Rounding::scaled, 4, RowPairWords<2>::kBytes> {
  RowPairWords<2> bytes;

  __device__ static void pack(const TileSource& source, const TileFormat& /*format*/,
                              std::uint8_t* to, std::uint8_t* /*header*/) {
    RowPairWords<2>::pack(
        to, [&](int i) { return source.scale_byte(i / 2 % 2, i / 4 * 32 + i % 2 * 16); });
  }

  __device__ void load(const std::uint8_t* from, const std::uint8_t*, const TileFormat&) {
    bytes.load(from);
  }

  __device__ float scale(int group, int row) const {
    const std::uint32_t both = e4m3_pair(bytes.words.at[group / 2], group % 2 == 1);
    return (row == 0 ? low_half(both) : high_half(both)) * kE4m3Unit * pair_unit<Codes>(row);
  }

#if MOERUN_PTX
  __device__ std::uint32_t rounded(int group) const {
    const std::uint32_t both = e4m3_pair(bytes.words.at[group / 2], group % 2 == 1);
    return multiply_pairs(multiply_pairs(both, constant_pair(kE4m3Unit)),
                          constant_pair(pair_unit<Codes>(0)));
  }
#endif

 private:
  static constexpr float kE4m3Unit = 0x1p120F;
};

}  // namespace moerun::gpu
