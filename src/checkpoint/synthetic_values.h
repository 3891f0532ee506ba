// The contents of random matrices, as pure functions of an index, so that the host and a GPU make
// the same weights. Indices count through a whole stack: expert by expert, row by row. No product
// here feeds a sum unless it is exact, so fusing the two changes nothing.
#pragma once

#include <cstdint>

#include "base/numeric.h"
#include "checkpoint/format.h"

namespace moerun {

// Values have a mean of zero and about this standard deviation.
struct SyntheticRecipe {
  std::uint64_t seed = 0;
  float deviation = 1;
};

// The bits of the nearest value of a type, which must have room for it.
MOERUN_HOST_DEVICE inline std::uint32_t rounded_bits(FloatType type, float value) {
  if (type != FloatType::f16) {
    return type == FloatType::f32 ? bits_of(value) : to_bf16(value);
  }
  const std::uint32_t magnitude = bits_of(value) & 0x7fffffff;
  const std::uint32_t sign = bits_of(value) >> 31 << 15;
  if (float_from_bits(magnitude) < 0x1p-14F) {
    return sign | (static_cast<std::uint32_t>(float_from_bits(magnitude) * 0x1p25F) + 1) / 2;
  }
  return sign | (((magnitude + 0x1000) >> 13) - (112 << 10));
}

// The inverse of read_float. Returns the value as it was rounded.
MOERUN_HOST_DEVICE inline float write_float(FloatType type, std::uint8_t* array, std::int64_t index,
                                            float value) {
  const std::uint32_t bits = rounded_bits(type, value);
  if (type == FloatType::f32) {
    std::memcpy(array + index * 4, &bits, 4);
  } else {
    std::memcpy(array + index * 2, &bits, 2);
  }
  return read_float(type, array, index);
}

namespace synthetic {

constexpr float kMeanRowScale = 0.125F;

// Of the weights before any row scale.
MOERUN_HOST_DEVICE inline float deviation(const SyntheticRecipe& recipe, const Format& format) {
  return format.has_row_scales ? recipe.deviation / kMeanRowScale : recipe.deviation;
}

// From 0.75 to 1.25, by nine bits.
MOERUN_HOST_DEVICE inline float variation(std::uint64_t noise) {
  return static_cast<float>(768 + (noise & 511)) * 0x1p-10F;
}

// What a float scale, or a header's d, must be for weights of that deviation. The divisors are the
// deviations of what it multiplies.
MOERUN_HOST_DEVICE inline float unit_for(const Format& format, float deviation) {
  constexpr float kRootOf12 = 3.4641F;
  constexpr float kOfTable = 67.44F;
  const auto codes = static_cast<float>(1 << format.bits);
  switch (format.encoding) {
    case Encoding::centred:
    case Encoding::zero_point:
      return deviation * kRootOf12 / (codes * 1.03F);
    case Encoding::table:
      return deviation / kOfTable;
    case Encoding::fp8:
      return deviation / 107.2F;
    case Encoding::nested_affine:
      return deviation / (codes * (format.bits == 2 ? 2.85F : 12.3F));
    case Encoding::nested_centred:
      return deviation / (codes * (format.bits == 3 ? 5.42F : 21.3F));
    case Encoding::nested_table:
      return deviation / (kOfTable * 18.5F);
    case Encoding::iq2_xs:
      return deviation / 55.9F;
    case Encoding::iq3_xxs:
    case Encoding::iq3_s:
      return deviation / 141;
    default:
      return deviation * kRootOf12 / codes;
  }
}

// Scales vary by a quarter and take either sign, as a quantizer's do.
MOERUN_HOST_DEVICE inline float signed_scale(float unit, std::uint64_t noise) {
  return (noise & 512) != 0 ? unit * variation(noise) : -unit * variation(noise);
}

MOERUN_HOST_DEVICE inline std::uint8_t byte_scale(const Format& format, float deviation,
                                                  std::uint64_t noise) {
  if (format.encoding == Encoding::nvfp4) {
    // Small scales are coarse, and may be zero, so the dithering keeps the mean of their squares.
    constexpr float kDeviationOfCodes = 2.926F;
    const float exact = deviation / kDeviationOfCodes;
    const int below = e4m3_below(exact < 416 ? exact : 416);
    const float low = from_e4m3(static_cast<std::uint8_t>(below));
    const float high = from_e4m3(static_cast<std::uint8_t>(below + 1));
    const float share = static_cast<float>(noise & 0xfff) * 0x1p-12F;
    const bool up = exact * exact > low * low + share * (high * high - low * low);
    return static_cast<std::uint8_t>(below + (up ? 1 : 0));
  }
  // Dithering between the two nearest powers of two makes neighbouring scales differ.
  const float deviation_of_codes = format.encoding == Encoding::mxfp8 ? 111 : 3.1F;
  return static_cast<std::uint8_t>((bits_of(deviation / deviation_of_codes) + (noise & 0x7fffff)) >>
                                   23);
}

// A bias is about 7/8 of its scale, and a header's m makes up for that.
MOERUN_HOST_DEVICE inline void write_nested_affine(const Format& format, std::uint64_t noise,
                                                   int group, const RowBuffers& out) {
  const std::uint32_t levels = format.bits == 2 ? 16 : 64;
  const auto draw = [&](int part, std::uint32_t count) {
    return static_cast<std::uint32_t>(noise >> (16 * part) & 0xffff) * count >> 16;
  };
  const std::uint32_t scale = levels / 4 + draw(0, levels * 3 / 4);
  const std::uint32_t stray = levels / 8 - 1;
  const std::uint32_t bias = (7 * scale + draw(1, 8)) / 8 + draw(2, 2 * stray + 1) - stray;
  if (format.bits == 2) {
    out.scales[group] = static_cast<std::uint8_t>(scale | bias << 4);
  } else {
    out.scales[group] = static_cast<std::uint8_t>(scale);
    out.biases[group] = static_cast<std::uint8_t>(bias);
  }
}

// The scale and any bias of a row's group, in a format with headers.
MOERUN_HOST_DEVICE inline void write_nested_group(const Format& format, std::uint64_t noise,
                                                  int group, const RowBuffers& out) {
  if (format.encoding == Encoding::nested_affine) {
    write_nested_affine(format, noise, group, out);
  } else if (format.is_grid()) {
    const std::int64_t bytes = format.scale_bytes(kGridGroup);
    for (int byte = 0; byte < bytes; ++byte) {
      out.scales[group * bytes + byte] = static_cast<std::uint8_t>(noise >> (8 * byte));
    }
  } else {
    // Beside codes of 3 or 4 bits, files have scales of 6 bits.
    out.scales[group] = static_cast<std::uint8_t>(format.bits <= 4 ? (noise & 63) - 32 : noise);
  }
}

MOERUN_HOST_DEVICE inline void write_header(const Format& format, float unit, std::uint64_t noise,
                                            int span, const RowBuffers& out) {
  if (format.encoding != Encoding::nested_affine) {
    write_float(FloatType::f16, out.headers, span, signed_scale(unit, noise));
    return;
  }
  const auto largest_code = static_cast<float>((1 << format.bits) - 1);
  const float d = write_float(FloatType::f16, out.headers, 2 * span, unit * variation(noise));
  write_float(FloatType::f16, out.headers, 2 * span + 1, d * largest_code * (4.0F / 7));
}

// The scale and any bias of a row's group, in a format whose scales are floats.
MOERUN_HOST_DEVICE inline void write_float_group(const Format& format, float unit,
                                                 std::uint64_t noise, int group,
                                                 const RowBuffers& out) {
  const int codes = 1 << format.bits;
  const float scale = write_float(format.type, out.scales, group, signed_scale(unit, noise));
  if (format.encoding == Encoding::affine) {
    write_float(format.type, out.biases, group, scale * static_cast<float>(codes - 1) * -0.5F);
  } else if (format.encoding == Encoding::zero_point) {
    const int stray = ceil_div(codes, 8);
    out.biases[group] =
        static_cast<std::uint8_t>(codes / 2 - stray + (noise >> 16 & (2 * stray - 1)));
  }
}

}  // namespace synthetic

// Eight bytes of the codes or floats.
MOERUN_HOST_DEVICE inline std::uint64_t synthetic_codes(const SyntheticRecipe& recipe,
                                                        const Format& format, std::uint64_t index) {
  const std::uint64_t noise = random_bits(recipe.seed, index);
  if (format.encoding == Encoding::mxfp8 || format.encoding == Encoding::fp8) {
    // Clears the lowest bit of each byte that would be NaN.
    constexpr std::uint64_t kEachByte = 0x0101010101010101;
    return noise ^ ((((noise & (0x7f * kEachByte)) + kEachByte) >> 7) & kEachByte);
  }
  if (format.encoding != Encoding::floats) {
    return noise;
  }
  constexpr float kDeviationOfNoise = 18918.6F;  // Of a uniform 16-bit number.
  const float step = synthetic::deviation(recipe, format) / kDeviationOfNoise;
  std::uint64_t floats = 0;
  for (int shift = 0; shift < 64; shift += 16) {
    const float centred = static_cast<float>((noise >> shift) & 0xffff) - 32767.5F;
    if (shift % format.bits == 0) {
      floats |= static_cast<std::uint64_t>(rounded_bits(format.type, centred * step)) << shift;
    }
  }
  return floats;
}

// Writes all but the codes of a row of the stack: scales, biases, headers and the row's scale.
// `out` points to that row's.
MOERUN_HOST_DEVICE inline void write_synthetic_factors(const SyntheticRecipe& recipe,
                                                       const Format& format, int columns,
                                                       std::uint64_t row, const RowBuffers& out) {
  const float deviation = synthetic::deviation(recipe, format);
  const float unit = format.group == 0 ? 0 : synthetic::unit_for(format, deviation);
  const int groups = format.group == 0 ? 0 : columns / format.group;
  for (int group = 0; group < groups; ++group) {
    const std::uint64_t noise = random_bits(~recipe.seed, row * groups + group);
    if (format.has_byte_scales()) {
      out.scales[group] = synthetic::byte_scale(format, deviation, noise);
    } else if (format.has_headers()) {
      synthetic::write_nested_group(format, noise, group, out);
    } else {
      synthetic::write_float_group(format, unit, noise, group, out);
    }
  }
  const int spans = format.has_headers() ? columns / kSpanColumns : 0;
  for (int span = 0; span < spans; ++span) {
    const std::uint64_t noise = random_bits(random_bits(recipe.seed, ~row), span);
    synthetic::write_header(format, unit, noise, span, out);
  }
  if (format.has_row_scales) {
    const float variation = synthetic::variation(random_bits(~recipe.seed, ~row));
    write_float(FloatType::f32, out.row_scales, 0, synthetic::kMeanRowScale * variation);
  }
}

}  // namespace moerun
