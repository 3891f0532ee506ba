// How the values of a weight matrix are stored. Device code includes this file.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/numeric.h"

namespace moerun {

enum class FloatType : std::uint8_t { f32, f16, bf16 };

// What a weight is. Codes are unsigned, and `centre` is 2^(bits - 1).
enum class Encoding : std::uint8_t {
  floats,      // The values themselves.
  affine,      // scale * code + bias.
  centred,     // scale * (code - centre).
  zero_point,  // scale * (code - bias), with a bias of one byte.
  table,       // scale * kTableValues[code].
  fp8,         // scale * e4m3(code).
  mxfp4,       // e2m1(code) * 2^(scale - 127), with a scale of one byte.
  mxfp8,       // e4m3(code) * 2^(scale - 127), likewise.
  nvfp4,       // e2m1(code) * e4m3(scale), likewise.

  // The rest have a header for each kSpanColumns: an f16 d, and if affine an f16 m after it.

  // d * scale * code - m * bias, with a scale and a bias of one byte each, below 64. With codes of
  // 2 bits the bias is instead the high nibble of the scale's byte.
  nested_affine,
  nested_centred,  // d * scale * (code - centre), with an int8 scale.
  nested_table,    // d * scale * kTableValues[code], likewise.

  // Signed rows of a grid, which grid_groups.h reads. A group has a quarter of each field of GGUF's
  // block, unchanged.
  iq2_xs,   // Codes: 16 bytes of rows and signs. Scales: 2 bytes.
  iq3_xxs,  // Codes: 16 bytes of rows, and 8 of signs and scales.
  iq3_s,    // Codes: 16 bytes of rows, and 8 of signs. Scales: 2 bytes of rows' ninth bits, and 1.
};

constexpr int kSpanColumns = 256;
constexpr int kGridGroup = 64;
inline constexpr std::int8_t kTableValues[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                                 1,    13,   25,  38,  53,  69,  89,  113};

MOERUN_HOST_DEVICE constexpr int bytes_of(FloatType type) {
  return type == FloatType::f32 ? 4 : 2;
}

// Element `index` of an array of that type, which need not be aligned.
MOERUN_HOST_DEVICE inline float read_float(FloatType type, const std::uint8_t* array,
                                           std::int64_t index) {
  if (type == FloatType::f32) {
    float value = 0;
    std::memcpy(&value, array + index * 4, sizeof value);
    return value;
  }
  std::uint16_t bits = 0;
  std::memcpy(&bits, array + index * 2, sizeof bits);
  return type == FloatType::f16 ? from_f16(bits) : from_bf16(bits);
}

// A sign, four bits of exponent and three of mantissa. The largest is 448; after it comes NaN.
MOERUN_HOST_DEVICE inline float from_e4m3(std::uint8_t byte) {
  const std::uint32_t code = byte & 0x7fU;
  if (code == 0x7f) {
    return float_from_bits(0x7fc00000);
  }
  const float magnitude =
      code < 8 ? static_cast<float>(code) * 0x1p-9F : float_from_bits((code << 20) + (120 << 23));
  return byte == code ? magnitude : -magnitude;
}

// The largest E4M3 code whose value is at most `magnitude`, which is not negative.
MOERUN_HOST_DEVICE inline int e4m3_below(float magnitude) {
  if (magnitude < 0x1p-6F) {
    return static_cast<int>(magnitude * 0x1p9F);
  }
  return static_cast<int>(bits_of(magnitude < 448 ? magnitude : 448) >> 20) - (120 << 3);
}

// Consecutive rows in a format: dense arrays, each row after row. Parts that the format lacks are
// not touched.
struct RowBuffers {
  std::uint8_t* codes = nullptr;
  std::uint8_t* scales = nullptr;
  std::uint8_t* biases = nullptr;
  std::uint8_t* headers = nullptr;
  std::uint8_t* row_scales = nullptr;
};

// A row is stored as MLX stores it: its codes (or floats) as a little-endian bit stream, and apart
// from them the scale and any bias of each group of columns. Files' types become these:
//
//   Q4_0, Q5_0, Q8_0  centred(4, 5 or 8)        Q2_K, Q4_K, Q5_K  nested_affine(2, 4 or 5)
//   Q4_1, Q5_1        affine(4 or 5, 32, f16)   Q3_K, Q6_K        nested_centred(3 or 6)
//   IQ4_NL            table()                   IQ4_XS            nested_table()
//   MXFP4             mxfp4()                   NVFP4             nvfp4(), perhaps with row scales
//   FP8               fp8()                     AWQ, GPTQ         zero_point(), or else centred()
//
// IQ1_S and IQ1_M widen to nested_centred(6), and IQ2_XXS and IQ2_S to nested_centred(8), with row
// scales of 1/8. A group is 32, 64 or 128 wide where it is free: a wider one repeats its scale.
struct Format {
  Encoding encoding = Encoding::floats;
  int bits = 16;                     // Of one code or float.
  int group = 0;                     // Columns that share a scale; 0 for floats.
  FloatType type = FloatType::bf16;  // Of the floats, or of scales and biases that are floats.
  bool has_row_scales = false;       // Whether an f32 for each row multiplies its weights too.

  static constexpr Format floats(FloatType type) {
    return {Encoding::floats, 8 * bytes_of(type), 0, type};
  }
  static constexpr Format affine(int bits, int group = 64, FloatType type = FloatType::bf16) {
    return {Encoding::affine, bits, group, type};
  }
  static constexpr Format centred(int bits, int group = 32, FloatType type = FloatType::f16) {
    return {Encoding::centred, bits, group, type};
  }
  static constexpr Format zero_point(int bits, int group, FloatType type) {
    return {Encoding::zero_point, bits, group, type};
  }
  static constexpr Format table() { return {Encoding::table, 4, 32, FloatType::f16}; }
  static constexpr Format fp8(int group = 128) { return {Encoding::fp8, 8, group, FloatType::f32}; }
  static constexpr Format mxfp4() { return {Encoding::mxfp4, 4, 32, FloatType::bf16}; }
  static constexpr Format mxfp8() { return {Encoding::mxfp8, 8, 32, FloatType::bf16}; }
  static constexpr Format nvfp4() { return {Encoding::nvfp4, 4, 16, FloatType::bf16}; }
  static constexpr Format nested_affine(int bits) {
    return {Encoding::nested_affine, bits, bits == 2 ? 16 : 32, FloatType::f16};
  }
  static constexpr Format nested_centred(int bits) {
    return {Encoding::nested_centred, bits, 16, FloatType::f16};
  }
  static constexpr Format nested_table() { return {Encoding::nested_table, 4, 32, FloatType::f16}; }
  static constexpr Format grid(Encoding encoding) {
    return {encoding, encoding == Encoding::iq2_xs ? 2 : 3, kGridGroup, FloatType::f16};
  }

  [[nodiscard]] constexpr Format with_row_scales(bool has = true) const {
    return {encoding, bits, group, type, has};
  }

  bool operator==(const Format&) const = default;

  // Whether a group's scale is a minifloat.
  [[nodiscard]] MOERUN_HOST_DEVICE constexpr bool has_byte_scales() const {
    return encoding >= Encoding::mxfp4 && encoding <= Encoding::nvfp4;
  }
  [[nodiscard]] MOERUN_HOST_DEVICE constexpr bool has_headers() const {
    return encoding >= Encoding::nested_affine;
  }
  [[nodiscard]] MOERUN_HOST_DEVICE constexpr bool is_grid() const {
    return encoding >= Encoding::iq2_xs;
  }

  // Whether a row of that width holds whole groups and spans.
  [[nodiscard]] constexpr bool fits(int columns) const {
    return group == 0 || columns % (has_headers() ? kSpanColumns : group) == 0;
  }

  // The bytes of one row's parts.
  [[nodiscard]] MOERUN_HOST_DEVICE constexpr std::int64_t code_bytes(std::int64_t columns) const {
    return columns * bits / 8;
  }
  [[nodiscard]] MOERUN_HOST_DEVICE constexpr std::int64_t scale_bytes(std::int64_t columns) const {
    if (is_grid()) {
      return encoding == Encoding::iq3_xxs ? 0 : columns / group * bits;
    }
    return group == 0 ? 0 : columns / group * (encoding < Encoding::mxfp4 ? bytes_of(type) : 1);
  }
  [[nodiscard]] MOERUN_HOST_DEVICE constexpr std::int64_t bias_bytes(std::int64_t columns) const {
    if (encoding == Encoding::affine) {
      return scale_bytes(columns);
    }
    const bool has_bytes =
        encoding == Encoding::zero_point || (encoding == Encoding::nested_affine && bits > 2);
    return has_bytes ? columns / group : 0;
  }
  [[nodiscard]] MOERUN_HOST_DEVICE constexpr std::int64_t header_bytes(std::int64_t columns) const {
    const int of_span = encoding == Encoding::nested_affine ? 4 : 2;
    return has_headers() ? columns / kSpanColumns * of_span : 0;
  }
  [[nodiscard]] MOERUN_HOST_DEVICE constexpr std::int64_t row_scale_bytes() const {
    return has_row_scales ? sizeof(float) : 0;
  }
  [[nodiscard]] MOERUN_HOST_DEVICE constexpr std::int64_t row_bytes(std::int64_t columns) const {
    return code_bytes(columns) + scale_bytes(columns) + bias_bytes(columns) +
           header_bytes(columns) + row_scale_bytes();
  }

  // The same arrays, so many rows on.
  [[nodiscard]] MOERUN_HOST_DEVICE RowBuffers skip_rows(const RowBuffers& from, std::int64_t rows,
                                                        std::int64_t columns) const {
    return {from.codes + rows * code_bytes(columns), from.scales + rows * scale_bytes(columns),
            from.biases + rows * bias_bytes(columns), from.headers + rows * header_bytes(columns),
            from.row_scales + rows * row_scale_bytes()};
  }

  // The arrays of so many rows, one after another and each aligned as `memory` is, up to 16 bytes.
  // They take no more than laid_out_bytes.
  [[nodiscard]] RowBuffers lay_out(std::uint8_t* memory, std::int64_t rows,
                                   std::int64_t columns) const;
  [[nodiscard]] constexpr std::int64_t laid_out_bytes(std::int64_t rows,
                                                      std::int64_t columns) const {
    return rows * row_bytes(columns) + kLayoutPadding;
  }
  static constexpr int kLayoutPadding = 4 * 16;
};

// "bf16", "q4", "mxfp4", "nvfp4"; an affine group other than 64 is appended, as in "q4g32".
// GGUF's types keep their names, such as "Q4_K", and makers' integers are as "int4g128".
std::string format_name(const Format& format);

// The formats that weights can be quantized to, and a summary of their names.
std::vector<Format> quantized_formats();
std::string quantized_format_names();

// The inverse of format_name, for those formats. Throws an Error that lists them.
Format parse_format(std::string_view name);

}  // namespace moerun
