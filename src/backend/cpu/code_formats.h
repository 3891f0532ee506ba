// How the formats of small integer codes are read from a panel.
#pragma once

#include "backend/cpu/vectors.h"

namespace moerun::cpu {

constexpr int kQuads = kBlockColumns / 4;

// A block's words, from some row on.
struct BlockWords {
  const std::uint8_t* first;
  std::int64_t stride;  // From a row's word to its next.

  [[nodiscard]] BlockWords from(int word) const { return {first + word * stride, stride}; }
};

// A format is a policy, which makes a block a sum of planes. `read_factors` reads those of each
// plane from a group's scales, and returns the next group. `quad` gives four columns of each row of
// a plane, as bytes that Simd::add_products takes.
template <class Simd>
struct CodeFormats {
  using Base = Vectors<Simd>;
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;
  using Dots = typename Simd::Dots;
  static constexpr int kLanes = Base::kLanes;
  static constexpr int kVectors = Base::kVectors;
  static constexpr std::uint32_t kEachByte = 0x01010101;

  // The index-th four columns of a block's fields of kBits, one to a byte.
  template <int kBits>
  MOERUN_TIER static Words fields(BlockWords words, int index) {
    constexpr int kPerByte = 8 / kBits;
    const auto word = Base::template load<Words>(words.from(index / kPerByte).first);
    return (word >> (index % kPerByte * kBits)) & (kEachByte * ((1U << kBits) - 1));
  }

  struct GroupFactors {
    Floats scales[kVectors];
    Floats biases[kVectors];
  };

  // How the planes of a block are summed. Formats that agree in this share their prefill kernel.
  template <int kCount>
  struct BiasedPlanes {
    static constexpr int kPlanes = kCount;
    static constexpr bool kBiased = true;

    MOERUN_TIER static Dots start(const InputBlock&) { return Dots{}; }
  };

  template <int kCount>
  struct RaisedPlanes {
    static constexpr int kPlanes = kCount;
    static constexpr bool kBiased = false;

    // The raised values can overflow a sum on the way, but with this start it wraps back.
    MOERUN_TIER static Dots start(const InputBlock& input) {
      return reinterpret_cast<Dots>(Simd::repeat_word(&input.mxfp4_correction));
    }
  };

  template <int kCodeBits>
  struct Affine {
    static constexpr int kBits = kCodeBits;
    // Sixteen products must fit a sum. If they may not, the bits above the fourth are a plane.
    static constexpr bool kSplit = kBits > 4 && sizeof(Dots{}[0]) == 2;
    static constexpr bool kLowered = kBits == 8 && Simd::kSignedWeights;  // By 128.
    using Sum = BiasedPlanes<kSplit ? 2 : 1>;

    MOERUN_TIER static const std::uint8_t* read_factors(FloatType type, const std::uint8_t* bytes,
                                                        GroupFactors* factors) {
      const int size = kPanelRows * bytes_of(type);
      Base::load_rows(type, bytes, factors[0].scales);
      Base::load_rows(type, bytes + size, factors[0].biases);
      for (int v = 0; v < kVectors; ++v) {
        if constexpr (kSplit) {
          factors[1].scales[v] = factors[0].scales[v] * 16;
        } else if constexpr (kLowered) {
          factors[0].biases[v] += factors[0].scales[v] * 128;
        }
      }
      return bytes + 2 * size;
    }

    MOERUN_TIER static Words quad(BlockWords words, int index, int plane) {
      constexpr int kLow = low_bits(kBits);
      if constexpr (kBits > kLow) {
        const Words low = fields<kLow>(words, index);
        const Words high = fields<kBits - kLow>(words.from(kLow), index);
        if constexpr (kSplit) {
          return plane == 0 ? low : high;
        }
        return low | high << kLow;
      } else if constexpr (kSplit) {
        return fields<4>(words, 2 * index + plane);
      } else {
        return fields<kBits>(words, index) ^ (kLowered ? kEachByte * 128 : 0);
      }
    }
  };

  // In both 4-bit float formats, a half in the scale undoes the doubling of the values.
  struct Mxfp4 {
    static constexpr int kBits = 4;
    using Sum = RaisedPlanes<1>;

    MOERUN_TIER static const std::uint8_t* read_factors(FloatType, const std::uint8_t* bytes,
                                                        GroupFactors* factors) {
      for (int v = 0; v < kVectors; ++v) {
        factors[0].scales[v] = Base::load_e8m0(bytes + v * kLanes) * 0.5F;
      }
      return bytes + kPanelRows;
    }

    MOERUN_TIER static Words quad(BlockWords words, int index, int /*plane*/) {
      return Simd::mxfp4_values(fields<4>(words, index));
    }
  };

  // Each of a block's two groups is a plane, which is zero in the other's columns.
  struct Nvfp4 {
    static constexpr int kBits = 4;
    using Sum = RaisedPlanes<2>;

    MOERUN_TIER static const std::uint8_t* read_factors(FloatType, const std::uint8_t* bytes,
                                                        GroupFactors* factors) {
      for (int v = 0; v < 2 * kVectors; ++v) {
        const Floats scales = Simd::load_e4m3(bytes + v * kLanes) * (kE4m3Divisor / 2);
        const auto is_nan = (Simd::load_bytes(bytes + v * kLanes) & 0x7f) == 0x7f;
        factors[v / kVectors].scales[v % kVectors] = is_nan ? __builtin_nanf("") : scales;
      }
      return bytes + 2 * kPanelRows;
    }

    MOERUN_TIER static Words quad(BlockWords words, int index, int plane) {
      return index / (kQuads / 2) == plane ? Mxfp4::quad(words, index, 0)
                                           : Words{} + kEachByte * kMxfp4Offset;
    }
  };
};

}  // namespace moerun::cpu
