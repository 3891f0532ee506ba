// The contents of random matrices, as pure functions of an index, so that the host and a GPU make
// the same weights. Indices count through a whole stack: expert by expert, row by row.
#pragma once

#include <cstdint>

#include "base/numeric.h"
#include "checkpoint/format.h"

namespace moerun {

// Values have a mean of zero and about this standard deviation. Floats, scales and biases are bf16.
struct SyntheticRecipe {
  std::uint64_t seed = 0;
  float deviation = 1;
};

// Eight bytes of the codes, or four floats.
MOERUN_HOST_DEVICE inline std::uint64_t synthetic_codes(const SyntheticRecipe& recipe,
                                                        const Format& format, std::uint64_t index) {
  const std::uint64_t noise = random_bits(recipe.seed, index);
  if (format.encoding == Encoding::mxfp8) {
    // Clears the lowest bit of each byte that would be NaN.
    constexpr std::uint64_t kEachByte = 0x0101010101010101;
    return noise ^ ((((noise & (0x7f * kEachByte)) + kEachByte) >> 7) & kEachByte);
  }
  if (format.encoding != Encoding::floats) {
    return noise;
  }
  constexpr float kDeviationOfNoise = 18918.6F;  // Of a uniform 16-bit number.
  const float step = recipe.deviation / kDeviationOfNoise;
  std::uint64_t floats = 0;
  for (int shift = 0; shift < 64; shift += 16) {
    const float centred = static_cast<float>((noise >> shift) & 0xffff) - 32767.5F;
    floats |= static_cast<std::uint64_t>(to_bf16(centred * step)) << shift;
  }
  return floats;
}

struct SyntheticGroup {
  std::uint16_t scale = 0;  // bf16 if affine; otherwise one byte.
  std::uint16_t bias = 0;
};

MOERUN_HOST_DEVICE inline SyntheticGroup synthetic_group(const SyntheticRecipe& recipe,
                                                         const Format& format,
                                                         std::uint64_t index) {
  const std::uint64_t noise = random_bits(~recipe.seed, index);
  if (format.encoding == Encoding::nvfp4) {
    // Small scales are coarse, and may be zero, so the dithering keeps the mean of their squares.
    constexpr float kDeviationOfCodes = 2.926F;
    const float exact = recipe.deviation / kDeviationOfCodes;
    const int below = e4m3_below(exact < 416 ? exact : 416);
    const float low = from_e4m3(static_cast<std::uint8_t>(below));
    const float high = from_e4m3(static_cast<std::uint8_t>(below + 1));
    // No product feeds a sum unless it is exact, so fusing the two changes nothing.
    const float share = static_cast<float>(noise & 0xfff) * 0x1p-12F;
    const bool up = exact * exact > low * low + share * (high * high - low * low);
    return {static_cast<std::uint16_t>(below + (up ? 1 : 0)), 0};
  }
  if (format.has_byte_scales()) {
    // Dithering between the two nearest powers of two makes neighbouring scales differ.
    const float deviation_of_codes = format.encoding == Encoding::mxfp8 ? 111 : 3.1F;
    const std::uint32_t exact = bits_of(recipe.deviation / deviation_of_codes);
    return {static_cast<std::uint16_t>((exact + (noise & 0x7fffff)) >> 23), 0};
  }
  // Scales vary by a quarter and take either sign, as a quantizer's do.
  const auto largest_code = static_cast<float>((1 << format.bits) - 1);
  const float step = recipe.deviation * 3.4641F / (largest_code + 1);
  const float variation = static_cast<float>(768 + (noise & 511)) * 0x1p-10F;
  const std::uint16_t scale = to_bf16((noise & 512) != 0 ? step * variation : -step * variation);
  return {scale, to_bf16(from_bf16(scale) * largest_code * -0.5F)};
}

}  // namespace moerun
