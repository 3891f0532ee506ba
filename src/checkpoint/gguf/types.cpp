#include "checkpoint/gguf/types.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <utility>

#include "checkpoint/gguf/block_codes.h"
#include "checkpoint/gguf/widened_types.h"

namespace moerun::gguf {
namespace {

// Each function's comment lists its block's fields, in order. d and m are f16.

constexpr int kHalf = 2;

// Q4_0, Q4_1, Q5_0, Q5_1 and IQ4_NL: d; perhaps m; perhaps 32 fifth bits; 16 bytes of nibbles.
template <int kBits, bool kHasBias>
void unpack_plain(Bytes block, const RowBuffers& out) {
  std::memcpy(out.scales, block, kHalf);
  if constexpr (kHasBias) {
    std::memcpy(out.biases, block + kHalf, kHalf);
  }
  const std::uint8_t* const rest = block + (kHasBias ? 2 : 1) * kHalf;
  if constexpr (kBits == 4) {
    copy_nibbles<16>(rest, out.codes);
  } else {
    Codes<32> codes;
    read_planes<16, 4>(rest + 4, codes);
    for (int i = 0; i < 4; ++i) {
      const std::uint64_t word = word_at<std::uint64_t>(&codes[8 * i]) | bits_as_bytes(rest[i])
                                                                             << 4;
      std::memcpy(&codes[8 * i], &word, sizeof word);
    }
    write_stream<kBits>(codes, out.codes);
  }
}

// d; 32 signed bytes.
void unpack_q8_0(Bytes block, const RowBuffers& out) {
  std::memcpy(out.scales, block, kHalf);
  Codes<32> codes;
  std::transform(block + kHalf, block + kHalf + 32, codes.begin(),
                 [](std::uint8_t byte) { return byte ^ 128; });
  write_stream<8>(codes, out.codes);
}

// The exponent; 16 bytes of nibbles.
void unpack_mxfp4(Bytes block, const RowBuffers& out) {
  *out.scales = block[0];
  copy_nibbles<16>(block + 1, out.codes);
}

// 4 scales, which have no sign, and whose NaN means zero; 32 bytes of nibbles.
void unpack_nvfp4(Bytes block, const RowBuffers& out) {
  for (int i = 0; i < 4; ++i) {
    const int scale = block[i] & 0x7f;
    out.scales[i] = scale == 0x7f ? 0 : scale;
  }
  copy_nibbles<8>(block + 4, out.codes);
  copy_nibbles<8>(block + 20, out.codes + 16);
}

// 16 bytes of a scale and a bias; 64 bytes of codes; d; m.
void unpack_q2_k(Bytes block, const RowBuffers& out) {
  std::memcpy(out.scales, block, 16);
  Codes<256> codes;
  read_planes<32, 2>(block + 16, codes);
  write_stream<2>(codes, out.codes);
  std::memcpy(out.headers, block + 80, 2 * kHalf);
}

// 32 bytes of third bits; 64 of low bits; the scales' 8 bytes of nibbles and 4 of high bits; d.
void unpack_q3_k(Bytes block, const RowBuffers& out) {
  Codes<256> codes;
  read_planes<32, 2>(block + 32, codes);
  read_planes<32, 1, 2>(block, codes);
  write_stream<3>(codes, out.codes);
  Codes<16> scales;
  read_planes<8, 4>(block + 96, scales);
  read_planes<4, 2, 4>(block + 104, scales);
  std::ranges::transform(scales, out.scales, [](std::uint8_t scale) { return scale - 32; });
  std::memcpy(out.headers, block + 108, kHalf);
}

// d; m; 12 bytes of scales and biases; perhaps 32 bytes of fifth bits; 128 bytes of nibbles.
template <int kBits>
void unpack_q4_or_q5_k(Bytes block, const RowBuffers& out) {
  std::memcpy(out.headers, block, 2 * kHalf);
  // The first four of each kind have a byte's low 6 bits. The rest have a nibble of the last four
  // bytes, and the top bits of the first ones.
  const auto nibbles = word_at<std::uint32_t>(block + 12);
  for (const int kind : {0, 1}) {
    const auto first = word_at<std::uint32_t>(block + 4 + 4 * kind);
    const std::array<std::uint32_t, 2> eight{
        first & 0x3f3f3f3f, (nibbles >> (4 * kind) & 0x0f0f0f0f) | (first >> 2 & 0x30303030)};
    std::memcpy(kind == 0 ? out.scales : out.biases, eight.data(), sizeof eight);
  }
  Codes<256> codes;
  read_planes<32, 4>(block + 16 + (kBits - 4) * 32, codes);
  if constexpr (kBits == 5) {
    read_planes<32, 1, 4>(block + 16, codes);
  }
  write_stream<kBits>(codes, out.codes);
}

// 128 bytes of nibbles; 64 of high bits; 16 signed scales; d.
void unpack_q6_k(Bytes block, const RowBuffers& out) {
  Codes<256> codes;
  read_planes<64, 4>(block, codes);
  read_planes<32, 2, 4>(block + 128, codes);
  write_stream<6>(codes, out.codes);
  std::memcpy(out.scales, block + 192, 16);
  std::memcpy(out.headers, block + 208, kHalf);
}

// d; the scales' 2 bytes of high bits and 4 of nibbles; 128 bytes of nibbles.
void unpack_iq4_xs(Bytes block, const RowBuffers& out) {
  std::memcpy(out.headers, block, kHalf);
  Codes<8> scales;
  read_planes<1, 4>(block + 4, scales);
  read_planes<1, 2, 4>(block + 2, scales);
  std::ranges::transform(scales, out.scales, [](std::uint8_t scale) { return scale - 32; });
  Codes<256> codes;
  read_planes<16, 4>(block + 8, codes);
  write_stream<4>(codes, out.codes);
}

// d; 64 bytes of rows and signs; 8 of scales.
void unpack_iq2_xs(Bytes block, const RowBuffers& out) {
  std::memcpy(out.headers, block, kHalf);
  std::memcpy(out.codes, block + 2, 64);
  std::memcpy(out.scales, block + 66, 8);
}

// IQ3_XXS: d; 64 bytes of rows; 32 of signs and scales.
// IQ3_S: d; 64 bytes of rows; 8 of their ninth bits; 32 of signs; 4 of scales.
template <bool kHasScales>
void unpack_iq3(Bytes block, const RowBuffers& out) {
  std::memcpy(out.headers, block, kHalf);
  for (int group = 0; group < 4; ++group) {
    std::memcpy(out.codes + 24 * group, block + 2 + 16 * group, 16);
    std::memcpy(out.codes + 24 * group + 16, block + (kHasScales ? 74 : 66) + 8 * group, 8);
    if constexpr (kHasScales) {
      std::memcpy(out.scales + 3 * group, block + 66 + 2 * group, 2);
      out.scales[3 * group + 2] = block[106 + group];
    }
  }
}

constexpr Type floats(std::uint32_t id, std::string_view name, FloatType type) {
  return {id, name, 1, bytes_of(type), Format::floats(type)};
}

template <int kWeights, int kBytes, Format kFormat, UnpackBlock kUnpack>
constexpr Type blocks(std::uint32_t id, std::string_view name, float row_scale = 1) {
  return {id,       name,    kWeights,
          kBytes,   kFormat, unpack_blocks<kWeights, kBytes, kFormat, kUnpack>,
          row_scale};
}

constexpr std::array kTypes = {
    floats(0, "F32", FloatType::f32),
    floats(1, "F16", FloatType::f16),
    floats(30, "BF16", FloatType::bf16),
    blocks<32, 18, Format::centred(4), unpack_plain<4, false>>(2, "Q4_0"),
    blocks<32, 20, Format::affine(4, 32, FloatType::f16), unpack_plain<4, true>>(3, "Q4_1"),
    blocks<32, 22, Format::centred(5), unpack_plain<5, false>>(6, "Q5_0"),
    blocks<32, 24, Format::affine(5, 32, FloatType::f16), unpack_plain<5, true>>(7, "Q5_1"),
    blocks<32, 34, Format::centred(8), unpack_q8_0>(8, "Q8_0"),
    blocks<256, 84, Format::nested_affine(2), unpack_q2_k>(10, "Q2_K"),
    blocks<256, 110, Format::nested_centred(3), unpack_q3_k>(11, "Q3_K"),
    blocks<256, 144, Format::nested_affine(4), unpack_q4_or_q5_k<4>>(12, "Q4_K"),
    blocks<256, 176, Format::nested_affine(5), unpack_q4_or_q5_k<5>>(13, "Q5_K"),
    blocks<256, 210, Format::nested_centred(6), unpack_q6_k>(14, "Q6_K"),
    blocks<256, 66, kWidenedIq2, widen_iq2_xxs>(16, "IQ2_XXS", kWidenedUnit),
    blocks<256, 74, Format::grid(Encoding::iq2_xs), unpack_iq2_xs>(17, "IQ2_XS"),
    blocks<256, 98, Format::grid(Encoding::iq3_xxs), unpack_iq3<false>>(18, "IQ3_XXS"),
    blocks<256, 50, kWidenedIq1, widen_iq1_s>(19, "IQ1_S", kWidenedUnit),
    blocks<32, 18, Format::table(), unpack_plain<4, false>>(20, "IQ4_NL"),
    blocks<256, 110, Format::grid(Encoding::iq3_s), unpack_iq3<true>>(21, "IQ3_S"),
    blocks<256, 82, kWidenedIq2, widen_iq2_s>(22, "IQ2_S", kWidenedUnit),
    blocks<256, 136, Format::nested_table(), unpack_iq4_xs>(23, "IQ4_XS"),
    blocks<256, 56, kWidenedIq1, widen_iq1_m>(29, "IQ1_M", kWidenedUnit),
    blocks<32, 17, Format::mxfp4(), unpack_mxfp4>(39, "MXFP4"),
    blocks<64, 36, Format::nvfp4(), unpack_nvfp4>(40, "NVFP4"),
};

// Forks of llama.cpp have ids of their own, which get no name.
constexpr std::array<std::pair<std::uint32_t, std::string_view>, 15> kOtherTypes{{
    {9, "Q8_1"},
    {15, "Q8_K"},
    {24, "I8"},
    {25, "I16"},
    {26, "I32"},
    {27, "I64"},
    {28, "F64"},
    {31, "Q4_0_4_4"},
    {32, "Q4_0_4_8"},
    {33, "Q4_0_8_8"},
    {34, "TQ1_0"},
    {35, "TQ2_0"},
    {41, "Q1_0"},
    {42, "Q2_0"},
    {43, "F8_E4M3"},
}};

}  // namespace

const Type* find_type(std::uint32_t id) {
  const auto* const found = std::ranges::find(kTypes, id, &Type::id);
  return found == kTypes.end() ? nullptr : found;
}

const Type& type_named(std::string_view name) {
  return kTypes.at(std::ranges::find(kTypes, name, &Type::name) - kTypes.begin());
}

std::string_view widening_note(const Format& format) {
  if (format == kWidenedIq1) {
    return "  widened from IQ1_S or IQ1_M";
  }
  return format == kWidenedIq2 ? "  widened from IQ2_XXS or IQ2_S" : "";
}

std::string unsupported_type_text(std::uint32_t id) {
  for (const auto& [other, name] : kOtherTypes) {
    if (other == id) {
      return fmt::format("type {} ({})", id, name);
    }
  }
  return fmt::format("the unknown type {}", id);
}

}  // namespace moerun::gguf
