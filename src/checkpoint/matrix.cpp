#include "checkpoint/matrix.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>
#include <type_traits>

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

template <int kBits>
void decode_affine_codes(const std::uint8_t* __restrict codes, int count, float scale, float bias,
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
      out[run * kCodes + i] = scale * code + bias;
    }
  }
}

void decode_affine_group(const Format& format, const std::uint8_t* codes, float scale, float bias,
                         float* out) {
  switch (format.bits) {
    case 2:
      return decode_affine_codes<2>(codes, format.group, scale, bias, out);
    case 3:
      return decode_affine_codes<3>(codes, format.group, scale, bias, out);
    case 4:
      return decode_affine_codes<4>(codes, format.group, scale, bias, out);
    case 5:
      return decode_affine_codes<5>(codes, format.group, scale, bias, out);
    case 6:
      return decode_affine_codes<6>(codes, format.group, scale, bias, out);
    default:
      return decode_affine_codes<8>(codes, format.group, scale, bias, out);
  }
}

void decode_minifloat_group(const Format& format, const std::uint8_t* __restrict codes,
                            std::uint8_t scale_byte, float* __restrict out) {
  const float scale =
      format.encoding == Encoding::nvfp4 ? from_e4m3(scale_byte) : from_e8m0(scale_byte);
  const std::int64_t bytes = format.code_bytes(format.group);
  if (format.encoding == Encoding::mxfp8) {
    for (std::int64_t i = 0; i < bytes; ++i) {
      out[i] = scale * from_e4m3(codes[i]);
    }
    return;
  }
  for (std::int64_t i = 0; i < bytes; ++i) {
    out[2 * i] = scale * kE2m1Values[codes[i] & 15];
    out[2 * i + 1] = scale * kE2m1Values[codes[i] >> 4];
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
    const std::uint8_t* codes = rows.codes + group * format.code_bytes(format.group);
    float* values = out + group * format.group;
    if (format.has_byte_scales()) {
      decode_minifloat_group(format, codes, rows.scales[group], values);
    } else {
      decode_affine_group(format, codes, read_float(format.type, rows.scales, group),
                          read_float(format.type, rows.biases, group), values);
    }
  }
}

}  // namespace

void Matrix::read_values(int expert, int first_row, std::span<float> out) const {
  const int count = static_cast<int>(out.size() / columns());
  const int batch = std::min(count, rows_per_batch());
  const std::int64_t batch_values = std::int64_t{batch} * columns();
  const auto bytes =
      std::make_unique_for_overwrite<std::uint8_t[]>(format_.row_bytes(batch_values));
  std::uint8_t* const scales = bytes.get() + format_.code_bytes(batch_values);
  const RowBuffers packed{bytes.get(), scales, scales + format_.scale_bytes(batch_values)};
  for (int done = 0; done < count; done += batch) {
    const int now = std::min(batch, count - done);
    read_rows(expert, first_row + done, now, packed);
    decode(format_, packed, std::int64_t{now} * columns(), &out[std::int64_t{done} * columns()]);
  }
}

}  // namespace moerun
