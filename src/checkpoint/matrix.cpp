#include "checkpoint/matrix.h"

#include <algorithm>
#include <array>
#include <bit>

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

void decode_affine_group(const Format& format, const std::uint8_t* __restrict codes, float scale,
                         float bias, float* __restrict out) {
  const std::int64_t bytes = format.code_bytes(format.group);
  if (format.bits == 8) {
    for (std::int64_t i = 0; i < bytes; ++i) {
      out[i] = scale * codes[i] + bias;
    }
    return;
  }
  for (std::int64_t i = 0; i < bytes; ++i) {
    out[2 * i] = scale * (codes[i] & 15) + bias;
    out[2 * i + 1] = scale * (codes[i] >> 4) + bias;
  }
}

void decode_mxfp4_group(const std::uint8_t* __restrict codes, float scale, float* __restrict out) {
  for (int i = 0; i < Format::mxfp4().group / 2; ++i) {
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
    if (format.encoding == Encoding::mxfp4) {
      decode_mxfp4_group(codes, from_e8m0(rows.scales[group]), values);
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
