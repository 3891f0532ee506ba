// How the values of a weight matrix are stored. Device code includes this file.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "base/numeric.h"

namespace moerun {

enum class FloatType : std::uint8_t { f32, f16, bf16 };

enum class Encoding : std::uint8_t {
  floats,  // The values themselves.
  affine,  // scale * code + bias, with an unsigned code.
  mxfp4,   // e2m1(code) * 2^(scale - 127), with a scale of one byte.
  mxfp8,   // e4m3(code) * 2^(scale - 127), likewise.
  nvfp4,   // e2m1(code) * e4m3(scale), likewise.
};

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

// A row is stored as MLX stores it: its codes (or floats) as a little-endian bit stream, and apart
// from them one scale and, if affine, one bias for each group of columns.
struct Format {
  Encoding encoding = Encoding::floats;
  int bits = 16;                     // Of one code or float.
  int group = 0;                     // Columns that share a scale; 0 for floats.
  FloatType type = FloatType::bf16;  // Of the floats, or of affine scales and biases.

  static constexpr Format floats(FloatType type) {
    return {Encoding::floats, 8 * bytes_of(type), 0, type};
  }
  static constexpr Format affine(int bits, int group = 64, FloatType type = FloatType::bf16) {
    return {Encoding::affine, bits, group, type};
  }
  static constexpr Format mxfp4() { return {Encoding::mxfp4, 4, 32, FloatType::bf16}; }
  static constexpr Format mxfp8() { return {Encoding::mxfp8, 8, 32, FloatType::bf16}; }
  static constexpr Format nvfp4() { return {Encoding::nvfp4, 4, 16, FloatType::bf16}; }

  bool operator==(const Format&) const = default;

  [[nodiscard]] MOERUN_HOST_DEVICE constexpr bool has_byte_scales() const {
    return encoding != Encoding::floats && encoding != Encoding::affine;
  }

  // Whether a row of that width holds whole groups.
  [[nodiscard]] constexpr bool fits(int columns) const {
    return group == 0 || columns % group == 0;
  }

  // The bytes of one row's three parts.
  [[nodiscard]] MOERUN_HOST_DEVICE constexpr std::int64_t code_bytes(std::int64_t columns) const {
    return columns * bits / 8;
  }
  [[nodiscard]] MOERUN_HOST_DEVICE constexpr std::int64_t scale_bytes(std::int64_t columns) const {
    return has_byte_scales() ? columns / group : bias_bytes(columns);
  }
  [[nodiscard]] MOERUN_HOST_DEVICE constexpr std::int64_t bias_bytes(std::int64_t columns) const {
    return encoding == Encoding::affine ? columns / group * bytes_of(type) : 0;
  }
  [[nodiscard]] MOERUN_HOST_DEVICE constexpr std::int64_t row_bytes(std::int64_t columns) const {
    return code_bytes(columns) + scale_bytes(columns) + bias_bytes(columns);
  }
};

// Consecutive rows in a format: three dense arrays, each row after row. Parts that the format
// lacks are not touched.
struct RowBuffers {
  std::uint8_t* codes = nullptr;
  std::uint8_t* scales = nullptr;
  std::uint8_t* biases = nullptr;
};

// "bf16", "q4", "mxfp4", "nvfp4"; an affine group other than 64 is appended, as in "q4g32".
std::string format_name(const Format& format);

// The formats that weights can be quantized to, and a summary of their names.
std::vector<Format> quantized_formats();
std::string quantized_format_names();

// The inverse of format_name, for those formats. Throws an Error that lists them.
Format parse_format(std::string_view name);

}  // namespace moerun
