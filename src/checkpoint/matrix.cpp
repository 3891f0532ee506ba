#include "checkpoint/matrix.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <type_traits>

#include "checkpoint/grid_groups.h"

namespace moerun {
namespace {

static_assert(std::endian::native == std::endian::little, "Formats are little-endian.");

constexpr std::array<float, 16> kE2m1Values = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                               -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};

// Two to the power of byte - 127. The smallest is subnormal, and the largest byte is no number.
float from_e8m0(std::uint8_t byte) {
  if (byte == 0xff) {
    return __builtin_nanf("");
  }
  return byte == 0 ? 0x1p-127F : float_from_bits(std::uint32_t{byte} << 23);
}

// The type is a constant so that the loop is vectorized.
template <FloatType type>
void decode_floats(const std::uint8_t* __restrict floats, std::int64_t count,
                   float* __restrict out) {
  for (std::int64_t i = 0; i < count; ++i) {
    out[i] = read_float(type, floats, i);
  }
}

// A group's weights are scale * (the code's value - zero) + bias.
struct Factors {
  float scale = 0;
  float bias = 0;
  int zero = 0;
};

Factors factors_of(const Format& format, const RowBuffers& rows, std::int64_t group) {
  const std::int64_t span = group * format.group / kSpanColumns;
  const auto header = [&](std::int64_t index) {
    return read_float(FloatType::f16, rows.headers, index);
  };
  const int centre = 1 << (format.bits - 1);
  switch (format.encoding) {
    case Encoding::affine:
      return {read_float(format.type, rows.scales, group),
              read_float(format.type, rows.biases, group)};
    case Encoding::centred:
      return {read_float(format.type, rows.scales, group), 0, centre};
    case Encoding::zero_point:
      return {read_float(format.type, rows.scales, group), 0, rows.biases[group]};
    case Encoding::mxfp4:
    case Encoding::mxfp8:
      return {from_e8m0(rows.scales[group])};
    case Encoding::nvfp4:
      return {from_e4m3(rows.scales[group])};
    case Encoding::nested_affine: {
      const int scale = format.bits == 2 ? rows.scales[group] & 15 : rows.scales[group];
      const int bias = format.bits == 2 ? rows.scales[group] >> 4 : rows.biases[group];
      return {header(2 * span) * scale, -header(2 * span + 1) * bias};
    }
    case Encoding::nested_centred:
    case Encoding::nested_table:
      return {header(span) * static_cast<std::int8_t>(rows.scales[group]), 0, centre};
    default:
      return {format.is_grid() ? header(span) : read_float(format.type, rows.scales, group)};
  }
}

template <int kBits>
void decode_integers(const std::uint8_t* __restrict codes, int count, Factors factors,
                     float* __restrict out) {
  // The fewest codes that fill whole bytes.
  constexpr int kCodes = 8 / std::gcd(kBits, 8);
  constexpr int kBytes = kCodes * kBits / 8;
  using Word = std::conditional_t<(kBytes > 4), std::uint64_t, std::uint32_t>;
  for (std::int64_t run = 0; run < count / kCodes; ++run) {
    Word word = 0;
    for (int i = 0; i < kBytes; ++i) {
      word |= Word{codes[run * kBytes + i]} << (8 * i);
    }
    for (int i = 0; i < kCodes; ++i) {
      const auto code = static_cast<int>((word >> (i * kBits)) & ((1 << kBits) - 1));
      out[run * kCodes + i] = factors.scale * (code - factors.zero) + factors.bias;
    }
  }
}

void decode_integer_group(const Format& format, const std::uint8_t* codes, Factors factors,
                          float* out) {
  switch (format.bits) {
    case 2:
      return decode_integers<2>(codes, format.group, factors, out);
    case 3:
      return decode_integers<3>(codes, format.group, factors, out);
    case 4:
      return decode_integers<4>(codes, format.group, factors, out);
    case 5:
      return decode_integers<5>(codes, format.group, factors, out);
    case 6:
      return decode_integers<6>(codes, format.group, factors, out);
    default:
      return decode_integers<8>(codes, format.group, factors, out);
  }
}

template <class Values>
void decode_nibbles(const std::uint8_t* __restrict codes, int count, const Values& values,
                    float scale, float* __restrict out) {
  for (int i = 0; i < count / 2; ++i) {
    out[2 * i] = scale * values[codes[i] & 15];
    out[2 * i + 1] = scale * values[codes[i] >> 4];
  }
}

void decode_group(const Format& format, const RowBuffers& rows, std::int64_t group,
                  float* __restrict out) {
  const std::uint8_t* __restrict codes = rows.codes + group * format.code_bytes(format.group);
  const Factors factors = factors_of(format, rows, group);
  switch (format.encoding) {
    case Encoding::mxfp4:
    case Encoding::nvfp4:
      return decode_nibbles(codes, format.group, kE2m1Values, factors.scale, out);
    case Encoding::table:
    case Encoding::nested_table:
      return decode_nibbles(codes, format.group, kTableValues, factors.scale, out);
    case Encoding::fp8:
    case Encoding::mxfp8:
      for (int i = 0; i < format.group; ++i) {
        out[i] = factors.scale * from_e4m3(codes[i]);
      }
      return;
    case Encoding::iq2_xs:
    case Encoding::iq3_xxs:
    case Encoding::iq3_s: {
      const GridGroup grid = read_grid_group(
          format.encoding, codes, rows.scales + group * format.scale_bytes(format.group));
      for (int i = 0; i < kGridGroup; ++i) {
        out[i] = factors.scale * grid.steps[i / 16] * grid.values[i];
      }
      return;
    }
    default:
      return decode_integer_group(format, codes, factors, out);
  }
}

// Rows have no padding, so several of them decode as one.
void decode(const Format& format, const RowBuffers& rows, std::int64_t count, float* out) {
  if (format.encoding == Encoding::floats) {
    switch (format.type) {
      case FloatType::f32:
        return decode_floats<FloatType::f32>(rows.codes, count, out);
      case FloatType::f16:
        return decode_floats<FloatType::f16>(rows.codes, count, out);
      case FloatType::bf16:
        return decode_floats<FloatType::bf16>(rows.codes, count, out);
    }
  }
  for (std::int64_t group = 0; group < count / format.group; ++group) {
    decode_group(format, rows, group, out + group * format.group);
  }
}

}  // namespace

void Matrix::read_values(int expert, int first_row, std::span<float> out) const {
  const int count = static_cast<int>(out.size() / columns());
  const int batch = std::min(count, rows_per_batch());
  const auto bytes =
      std::make_unique_for_overwrite<std::uint8_t[]>(format_.laid_out_bytes(batch, columns()));
  const RowBuffers packed = format_.lay_out(bytes.get(), batch, columns());
  for (int done = 0; done < count; done += batch) {
    const int now = std::min(batch, count - done);
    read_rows(expert, first_row + done, now, packed);
    decode(format_, packed, std::int64_t{now} * columns(), &out[std::int64_t{done} * columns()]);
    for (int row = 0; format_.has_row_scales && row < now; ++row) {
      const float scale = read_float(FloatType::f32, packed.row_scales, row);
      for (float& value : out.subspan(std::int64_t{done + row} * columns(), columns())) {
        value *= scale;
      }
    }
  }
}

}  // namespace moerun
