// The kernels on quantized weights and int8 activations; float_kernels.h says how a tier uses them.
#pragma once

#include <algorithm>

#include "backend/cpu/float_kernels.h"

namespace moerun::cpu {

template <class Simd>
struct CodeKernels {
  using Base = FloatKernels<Simd>;
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;
  using Shorts = typename Simd::Shorts;
  static constexpr int kLanes = Base::kLanes;
  static constexpr int kVectors = Base::kVectors;
  static constexpr int kQuads = kBlockColumns / 4;
  static constexpr int kWordStride = kPanelRows * 4;  // Bytes from a row's word to its next.

  MOERUN_TIER static Words nibbles(const std::uint8_t* words, int word, int half) {
    return (Base::template load<Words>(words + word * kWordStride) >> (4 * half)) & 0x0f0f0f0f;
  }

  struct GroupFactors {
    Floats scales[kVectors];
    Floats biases[kVectors];
  };

  // A format is a policy. `read_factors` reads the start of a group and returns its codes. `quad`
  // gives four columns of each row as bytes so small that sixteen products fit 16 bits; a wider
  // code is the sum of kPlanes such bytes, each worth sixteen times the one before.
  template <int kCodeBits>
  struct Affine {
    static constexpr int kBits = kCodeBits;
    static constexpr int kPlanes = kBits / 4;
    static constexpr bool kBiased = true;

    MOERUN_TIER static const std::uint8_t* read_factors(FloatType type, const std::uint8_t* bytes,
                                                        GroupFactors& factors) {
      const int size = kPanelRows * bytes_of(type);
      Base::load_rows(type, bytes, factors.scales);
      Base::load_rows(type, bytes + size, factors.biases);
      return bytes + 2 * size;
    }

    MOERUN_TIER static Words quad(const std::uint8_t* words, int index, int plane) {
      return kBits == 4 ? nibbles(words, index / 2, index % 2) : nibbles(words, index, plane);
    }

    MOERUN_TIER static Shorts start(const InputBlock&) { return Shorts{}; }
  };

  struct Mxfp4 {
    static constexpr int kBits = 4;
    static constexpr int kPlanes = 1;
    static constexpr bool kBiased = false;

    MOERUN_TIER static const std::uint8_t* read_factors(FloatType, const std::uint8_t* bytes,
                                                        GroupFactors& factors) {
      for (int v = 0; v < kVectors; ++v) {
        factors.scales[v] =
            reinterpret_cast<Floats>(Simd::load_bytes(bytes + v * kLanes) << 23) * 0.5F;
      }
      return bytes + kPanelRows;
    }

    MOERUN_TIER static Words quad(const std::uint8_t* words, int index, int /*plane*/) {
      return Simd::mxfp4_values(nibbles(words, index / 2, index % 2));
    }

    // The raised values can overflow a sum on the way, but with this start it wraps back.
    MOERUN_TIER static Shorts start(const InputBlock& input) {
      return reinterpret_cast<Shorts>(Simd::repeat_word(input.mxfp4_correction.data()));
    }
  };

  // Unpacks one block of one vector of rows into registers, and runs every input past it.
  template <class Policy>
  MOERUN_TIER static void multiply_block(const std::uint8_t* words, int plane, Floats scale,
                                         Floats bias, std::span<const InputBlock* const> inputs,
                                         std::int64_t block, float* sums, std::int64_t stride) {
    Words quads[kQuads];
    for (int q = 0; q < kQuads; ++q) {
      quads[q] = Policy::quad(words, q, plane);
    }
    for (const InputBlock* const row : inputs) {
      const InputBlock& input = row[block];
      Shorts pairs = Policy::start(input);
      for (int q = 0; q < kQuads; ++q) {
        pairs += Simd::multiply_pairs(quads[q], Simd::repeat_word(&input.codes[4 * q]));
      }
      Floats sum = Base::load(sums) + Simd::add_pairs(pairs) * (scale * input.scale);
      if (Policy::kBiased && plane == 0) {
        sum += bias * input.sum;
      }
      Base::store(sums, sum);
      sums += stride;
    }
  }

  template <class Policy>
  MOERUN_TIER static void multiply_panel(const PanelProduct<InputBlock>& product,
                                         std::span<const InputBlock* const> inputs, float* sums) {
    constexpr int kBlockBytes = kPanelRows * kBlockColumns * Policy::kBits / 8;
    const Format format = product.format;
    const std::int64_t stride = product.sums_stride;
    const int blocks = product.last_column / kBlockColumns;
    const std::uint8_t* bytes = product.panel;
    for (std::int64_t block = 0; block < blocks;) {
      GroupFactors factors{};
      __builtin_prefetch(bytes + kPrefetchBytes);
      bytes = Policy::read_factors(format.type, bytes, factors);
      for (const std::int64_t end = block + format.group / kBlockColumns; block < end; ++block) {
        for (int line = 0; line < kBlockBytes; line += 64) {
          __builtin_prefetch(bytes + kPrefetchBytes + line);
        }
#pragma GCC unroll 8
        for (int part = 0; part < kVectors * Policy::kPlanes; ++part) {
          const int v = part % kVectors;
          const int plane = part / kVectors;
          const Floats scale = factors.scales[v] * static_cast<float>(1 << (4 * plane));
          multiply_block<Policy>(bytes + v * sizeof(Words), plane, scale, factors.biases[v], inputs,
                                 block, sums + v * kLanes, stride);
        }
        bytes += kBlockBytes;
      }
    }
  }

  template <class Policy>
  [[gnu::flatten]] MOERUN_TIER static void multiply_as(const PanelProduct<InputBlock>& product) {
    if (product.inputs.size() > 1) {
      return multiply_panel<Policy>(product, product.inputs, product.sums);
    }
    // Local copies let the compiler keep a single input's sums in registers.
    const InputBlock* const input = product.inputs[0];
    float sums[kPanelRows];
    std::memcpy(sums, product.sums, sizeof sums);
    multiply_panel<Policy>(product, {&input, 1}, sums);
    std::memcpy(product.sums, sums, sizeof sums);
  }

  MOERUN_TIER static void multiply(const PanelProduct<InputBlock>& product) {
    if (product.format.encoding == Encoding::mxfp4) {
      multiply_as<Mxfp4>(product);
    } else if (product.format.bits == 4) {
      multiply_as<Affine<4>>(product);
    } else {
      multiply_as<Affine<8>>(product);
    }
  }

  // Plain loops, which the compiler vectorizes.
  MOERUN_TIER static void quantize(const float* __restrict values, std::span<InputBlock> blocks) {
    constexpr float kRounder = 0x1.8p23F;  // Leaves the nearest integer in the low bits.
    constexpr float kSmallest = 1e-30F;    // Its reciprocal is finite.
    for (InputBlock& block : blocks) {
      // As integers, magnitudes keep their order, and a NaN is the largest.
      std::uint32_t largest = bits_of(kSmallest);
#pragma GCC unroll 1
      for (int i = 0; i < kBlockColumns; ++i) {
        largest = std::max(largest, bits_of(values[i]) & 0x7fffffff);
      }
      const float factor = 127 / float_from_bits(largest);
      for (int i = 0; i < kBlockColumns; ++i) {
        block.codes[i] = static_cast<std::int8_t>(bits_of(values[i] * factor + kRounder));
      }
      Shorts pairs{};
      for (int q = 0; q < kQuads; ++q) {
        pairs += Simd::multiply_pairs(Words{} + 0x01010101, Simd::repeat_word(&block.codes[4 * q]));
      }
      const auto first = static_cast<std::int16_t>(pairs[0]);
      const auto last = static_cast<std::int16_t>(pairs[1]);
      block.scale = float_from_bits(largest) * (1.0F / 127);
      block.sum = block.scale * static_cast<float>(first + last);
      block.mxfp4_correction = {static_cast<std::int16_t>(-kMxfp4Offset * first),
                                static_cast<std::int16_t>(-kMxfp4Offset * last)};
      values += kBlockColumns;
    }
  }
};

template <class Simd>
constexpr Kernels kKernelsOf{CodeKernels<Simd>::multiply, FloatKernels<Simd>::multiply,
                             CodeKernels<Simd>::quantize, FloatKernels<Simd>::activate,
                             FloatKernels<Simd>::absorb_scores};

}  // namespace moerun::cpu
