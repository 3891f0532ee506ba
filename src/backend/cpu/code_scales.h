// How a panel's scales become floats.
#pragma once

#include "backend/cpu/code_values.h"

namespace moerun::cpu {

// Each kind of scales has kParts in a block, for equal shares of its columns, and kHeaders f16
// values in a span. `read` fills the factors of each part at the start of a group, and returns the
// next group. Only a kind that is kBiased fills the biases.
template <class Simd>
struct CodeScales {
  using Base = Vectors<Simd>;
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;
  static constexpr int kLanes = Base::kLanes;
  static constexpr int kVectors = Base::kVectors;

  // Of the rows of a panel. A header's d and m are held as a scale and a bias.
  struct Factors {
    Floats scales[kVectors];
    Floats biases[kVectors];
  };

  template <int kPartCount, bool kHasBias, int kHeaderCount = 0>
  struct Shape {
    static constexpr int kParts = kPartCount;
    static constexpr bool kBiased = kHasBias;
    static constexpr int kHeaders = kHeaderCount;
  };

  // From the index-th byte of each row.
  MOERUN_TIER static Words bytes(const std::uint8_t* scales, int index, int vector) {
    return Simd::load_bytes(scales + index * kPanelRows + vector * kLanes);
  }

  struct Unbiased : Shape<1, false> {
    MOERUN_TIER static const std::uint8_t* read(const Format& format, const BlockPlace& block,
                                                const Factors& /*header*/, Factors* parts) {
      Base::load_rows(format.type, block.scales, parts[0].scales);
      return block.scales + kPanelRows * bytes_of(format.type);
    }
  };

  // A centre or a zero point becomes a bias, so three encodings share their kernels.
  struct Biased : Shape<1, true> {
    MOERUN_TIER static const std::uint8_t* read(const Format& format, const BlockPlace& block,
                                                const Factors& header, Factors* parts) {
      const std::uint8_t* const rest = Unbiased::read(format, block, header, parts);
      if (format.encoding == Encoding::affine) {
        Base::load_rows(format.type, rest, parts[0].biases);
        return rest + kPanelRows * bytes_of(format.type);
      }
      if (format.encoding == Encoding::centred) {
        for (int v = 0; v < kVectors; ++v) {
          parts[0].biases[v] = parts[0].scales[v] * static_cast<float>(-(1 << (format.bits - 1)));
        }
        return rest;
      }
      for (int v = 0; v < kVectors; ++v) {
        parts[0].biases[v] = -parts[0].scales[v] * Base::to_floats(bytes(rest, 0, v));
      }
      return rest + kPanelRows;
    }
  };

  // This and the next are halved, for E2m1's doubled values.
  struct E8m0 : Shape<1, false> {
    MOERUN_TIER static const std::uint8_t* read(const Format&, const BlockPlace& block,
                                                const Factors& /*header*/, Factors* parts) {
      for (int v = 0; v < kVectors; ++v) {
        parts[0].scales[v] = Base::load_e8m0(block.scales + v * kLanes) * 0.5F;
      }
      return block.scales + kPanelRows;
    }
  };

  struct E4m3 : Shape<2, false> {
    MOERUN_TIER static const std::uint8_t* read(const Format&, const BlockPlace& block,
                                                const Factors& /*header*/, Factors* parts) {
      for (int v = 0; v < 2 * kVectors; ++v) {
        const Floats scales = Simd::load_e4m3(block.scales + v * kLanes) * (kE4m3Divisor / 2);
        const auto is_nan = (bytes(block.scales, 0, v) & 0x7f) == 0x7f;
        parts[v / kVectors].scales[v % kVectors] = is_nan ? __builtin_nanf("") : scales;
      }
      return block.scales + 2 * kPanelRows;
    }
  };

  // With two parts, a scale and its bias share a byte.
  template <int kParts>
  struct NestedAffine : Shape<kParts, true, 2> {
    MOERUN_TIER static const std::uint8_t* read(const Format&, const BlockPlace& block,
                                                const Factors& header, Factors* parts) {
      for (int v = 0; v < kParts * kVectors; ++v) {
        const Words first = bytes(block.scales, 0, v);
        const Words scale = kParts == 1 ? first : first & 15;
        const Words bias = kParts == 1 ? bytes(block.scales, 1, v) : first >> 4;
        Factors& part = parts[v / kVectors];
        part.scales[v % kVectors] = header.scales[v % kVectors] * Base::to_floats(scale);
        part.biases[v % kVectors] = -header.biases[v % kVectors] * Base::to_floats(bias);
      }
      return block.scales + 2 * kPanelRows;
    }
  };

  template <int kParts>
  struct NestedSigned : Shape<kParts, false, 1> {
    MOERUN_TIER static const std::uint8_t* read(const Format&, const BlockPlace& block,
                                                const Factors& header, Factors* parts) {
      for (int v = 0; v < kParts * kVectors; ++v) {
        // A byte's sign becomes the word's.
        parts[v / kVectors].scales[v % kVectors] = header.scales[v % kVectors] * 0x1p-24F *
                                                   Base::to_floats(bytes(block.scales, 0, v) << 24);
      }
      return block.scales + kParts * kPanelRows;
    }
  };

  // A group is two blocks, and each reads its own steps.
  template <Encoding kEncoding>
  struct GridSteps : Shape<kEncoding == Encoding::iq2_xs ? 2 : 1, false, 1> {
    MOERUN_TIER static Floats odd(Words nibbles) { return Base::to_floats((nibbles & 15) * 2 + 1); }

    MOERUN_TIER static Floats step(const BlockPlace& block, int part, int vector) {
      if constexpr (kEncoding == Encoding::iq2_xs) {
        return odd(bytes(block.scales, block.number % 2, vector) >> (4 * part)) * 0.125F;
      } else if constexpr (kEncoding == Encoding::iq3_xxs) {
        return odd(CodeValues<Simd>::word(block, 2, vector) >> 28) * 0.25F;
      } else {
        return odd(bytes(block.scales, 2, vector) >> (block.number % 2 * 4));
      }
    }

    MOERUN_TIER static const std::uint8_t* read(const Format&, const BlockPlace& block,
                                                const Factors& header, Factors* parts) {
      for (int part = 0; part < GridSteps::kParts; ++part) {
        for (int v = 0; v < kVectors; ++v) {
          parts[part].scales[v] = header.scales[v] * step(block, part, v);
        }
      }
      constexpr std::int64_t kGroupBytes = Format::grid(kEncoding).scale_bytes(kGridGroup);
      return block.scales + block.number % 2 * kGroupBytes * kPanelRows;
    }
  };
};

}  // namespace moerun::cpu
