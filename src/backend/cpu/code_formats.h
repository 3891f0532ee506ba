// A format of small integer codes is a policy: a kind of codes with a kind of scales.
#pragma once

#include "backend/cpu/code_scales.h"

namespace moerun::cpu {

constexpr int kQuads = kBlockColumns / 4;

template <class Simd>
struct CodeFormats {
  using Base = Vectors<Simd>;
  using Values = CodeValues<Simd>;
  using Scales = CodeScales<Simd>;
  using Factors = typename Scales::Factors;
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;
  using Dots = typename Simd::Dots;
  static constexpr int kVectors = Base::kVectors;

  // Then a sum takes half of a plane's products, and must hold them in 16 bits.
  static constexpr bool kNarrowDots = sizeof(Dots{}[0]) == 2;

  // A block is a sum of planes, each with its own factors: for each part of its columns, either the
  // bytes or their two nibbles. Formats that agree in this share their prefill kernel.
  template <int kPartCount, int kLevelCount, bool kIsRaised, bool kHasBias>
  struct Planes {
    static constexpr int kParts = kPartCount;
    static constexpr int kLevels = kLevelCount;
    static constexpr int kPlanes = kParts * kLevels;
    static constexpr int kPlaneQuads = kQuads / kParts;

    static constexpr int first_quad(int plane) { return plane / kLevels * kPlaneQuads; }
    static constexpr bool has_bias(int plane) { return kHasBias && plane % kLevels == 0; }

    MOERUN_TIER static Dots correction(const InputBlock& input, int plane) {
      const auto whole = reinterpret_cast<Dots>(Simd::repeat_word(&input.correction));
      const auto first = reinterpret_cast<Dots>(Simd::repeat_word(&input.first_half_correction));
      return kParts == 1 ? whole : plane < kLevels ? first : whole - first;
    }

    // Raised bytes can overflow a sum on the way, but with this start it wraps back.
    MOERUN_TIER static Dots start(const InputBlock& input, int plane) {
      return kIsRaised ? correction(input, plane) : Dots{};
    }

    // What a plane's bias multiplies.
    MOERUN_TIER static auto input_sum(const InputBlock& input, int plane) {
      if constexpr (kParts == 1) {
        return input.sum;
      } else {
        return Simd::to_floats(correction(input, plane)) * (input.scale / -kRaise);
      }
    }
  };

  // With kRaises, the middle of the codes' range becomes kRaise, and the sums take it for zero.
  // That needs no bias for a centre, and lets narrow sums hold codes of 5 bits, or of 6 in halves.
  template <class CodeKind, class ScaleKind, bool kRaises = false, bool kCheap = true>
  struct Policy {
    using Codes = CodeKind;
    static constexpr int kHeaders = ScaleKind::kHeaders;
    // If not, the blocks are unpacked even for a single input.
    static constexpr bool kStreams = kCheap && (kHeaders == 0 || Simd::kStreamsSpans);
    static constexpr bool kSplit = kNarrowDots && Codes::kBits > 4 && !kRaises;
    static constexpr bool kLowered = Codes::kBits == 8 && Simd::kSignedWeights;
    static constexpr int kPivot = kRaises || kLowered ? 1 << (Codes::kBits - 1) : 0;
    static constexpr int kOffset = kPivot - Codes::kZero;  // Of what the sums take for zero.
    using Sum =
        Planes<ScaleKind::kParts, kSplit ? 2 : 1, kRaises, ScaleKind::kBiased || kOffset != 0>;

    // Those of each plane, at the start of a group. Returns the next group.
    MOERUN_TIER static const std::uint8_t* read_factors(const Format& format,
                                                        const BlockPlace& block,
                                                        const Factors& header, Factors* planes) {
      Factors parts[Sum::kParts];
      const std::uint8_t* const next = ScaleKind::read(format, block, header, parts);
      for (int part = 0; part < Sum::kParts; ++part) {
        Factors* const levels = planes + part * Sum::kLevels;
        for (int v = 0; v < kVectors; ++v) {
          const Floats scale = levels[0].scales[v] = parts[part].scales[v];
          if constexpr (kSplit) {
            levels[1].scales[v] = scale * 16;
          }
          if constexpr (ScaleKind::kBiased) {
            const Floats bias = parts[part].biases[v];
            levels[0].biases[v] = kOffset == 0 ? bias : bias + scale * float{kOffset};
          } else if constexpr (kOffset != 0) {
            levels[0].biases[v] = scale * float{kOffset};
          }
        }
      }
      return next;
    }

    // The index-th four columns of a plane.
    MOERUN_TIER static Words quad(const BlockPlace& block, int plane, int index, int vector) {
      index += Sum::first_quad(plane);
      if constexpr (kSplit) {
        return Codes::nibbles(block, index, vector, plane % 2);
      } else if constexpr (kRaises) {
        return Codes::quad(block, index, vector) + kEachByte * (kRaise - kPivot);
      } else {
        return Codes::quad(block, index, vector) ^ (kEachByte * kPivot);
      }
    }
  };

  template <int kBits, bool kCentred = false>
  using Integers = typename Values::template Integers<kBits, kCentred>;

  template <int kBits>
  using Affine = Policy<Integers<kBits>, typename Scales::Biased>;

  template <int kBits>
  using NestedAffine =
      Policy<Integers<kBits>, typename Scales::template NestedAffine<kBits == 2 ? 2 : 1>,
             kBits == 5 && kNarrowDots>;

  template <int kBits>
  using NestedCentred =
      Policy<Integers<kBits, true>, typename Scales::template NestedSigned<2>, (kBits < 8)>;

  template <Encoding kEncoding>
  using Grid = Policy<typename Values::template SignedGrid<kEncoding>,
                      typename Scales::template GridSteps<kEncoding>, kEncoding == Encoding::iq3_s,
                      /*kCheap=*/false>;

  template <template <int> class Family, int... kBits>
  static void with_bits(const Format& format, const auto& use) {
    ((format.bits == kBits ? use(Family<kBits>()) : void()), ...);
  }

  // Calls `use` with the policy of a format for which has_kernel holds.
  static void with_policy(const Format& format, const auto& use) {
    switch (format.encoding) {
      case Encoding::centred:
        if constexpr (kNarrowDots) {
          if (format.bits == 5) {
            return use(Policy<Integers<5, true>, typename Scales::Unbiased, true>());
          }
        }
        [[fallthrough]];
      case Encoding::affine:
      case Encoding::zero_point:
        return with_bits<Affine, 2, 3, 4, 5, 6, 8>(format, use);
      case Encoding::table:
        return use(Policy<typename Values::Table, typename Scales::Unbiased>());
      case Encoding::mxfp4:
        return use(Policy<typename Values::E2m1, typename Scales::E8m0, true>());
      case Encoding::nvfp4:
        return use(Policy<typename Values::E2m1, typename Scales::E4m3, true>());
      case Encoding::nested_affine:
        return with_bits<NestedAffine, 2, 4, 5>(format, use);
      case Encoding::nested_centred:
        return with_bits<NestedCentred, 3, 6, 8>(format, use);
      case Encoding::nested_table:
        return use(Policy<typename Values::Table, typename Scales::template NestedSigned<1>>());
      case Encoding::iq2_xs:
        return use(Grid<Encoding::iq2_xs>());
      case Encoding::iq3_xxs:
        return use(Grid<Encoding::iq3_xxs>());
      case Encoding::iq3_s:
        return use(Grid<Encoding::iq3_s>());
      case Encoding::floats:
      case Encoding::fp8:
      case Encoding::mxfp8:
        return;  // These take floats.
    }
  }

  // Walks through a panel's blocks.
  template <class Chosen>
  class Reader {
   public:
    explicit Reader(const PanelProduct<InputBlock>& product)
        : block_{product.panel.start - kCodeStep, product.panel.stride, nullptr, -1},
          next_scales_(product.panel.scales),
          format_(product.format),
          group_blocks_(ceil_div(product.format.group, kBlockColumns)) {}

    MOERUN_TIER void next_block() {
      block_.words += kCodeStep;
      ++block_.number;
      if (Chosen::kHeaders > 0 && block_.number % (kSpanColumns / kBlockColumns) == 0) {
        read_header();
      }
      if (Chosen::kHeaders > 0 || blocks_left_-- == 0) {
        // As much as a group of 16-bit scales and biases.
        prefetch<2 * kCacheLine>(next_scales_ + kScalesAhead);
        block_.scales = next_scales_;
        next_scales_ = Chosen::read_factors(format_, block_, header_, factors_);
        blocks_left_ = group_blocks_ - 1;
      }
    }

    [[nodiscard]] const BlockPlace& block() const { return block_; }
    [[nodiscard]] const Factors& factors(int plane) const { return factors_[plane]; }

    // Requests the block that is this many after the next.
    [[gnu::always_inline]] void request(int ahead) const {
      for (int word = 0; word < Chosen::Codes::kWords; ++word) {
        prefetch<kCodeStep>(block_.words + word * block_.stride + (ahead + 1) * kCodeStep);
      }
    }

   private:
    MOERUN_TIER void read_header() {
      constexpr int kBytes = kPanelRows * bytes_of(FloatType::f16);
      prefetch<2 * kBytes>(next_scales_ + kScalesAhead);
      Base::load_rows(FloatType::f16, next_scales_, header_.scales);
      if constexpr (Chosen::kHeaders == 2) {
        Base::load_rows(FloatType::f16, next_scales_ + kBytes, header_.biases);
      }
      next_scales_ += Chosen::kHeaders * kBytes;
    }

    BlockPlace block_;
    const std::uint8_t* next_scales_;
    Format format_;
    int group_blocks_;
    int blocks_left_ = 0;  // In the current group.
    Factors header_{};
    Factors factors_[Chosen::Sum::kPlanes]{};
  };
};

}  // namespace moerun::cpu
