// The kernels on quantized weights and int8 activations; vectors.h says how a tier uses them.
#pragma once

#include <algorithm>

#include "backend/cpu/code_formats.h"
#include "backend/cpu/float_kernels.h"

namespace moerun::cpu {

template <class Simd>
struct CodeKernels {
  using Base = Vectors<Simd>;
  using Formats = CodeFormats<Simd>;
  using Factors = typename Formats::Factors;
  template <class Policy>
  using Reader = typename Formats::template Reader<Policy>;
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;
  using Dots = typename Simd::Dots;
  static constexpr int kLanes = Base::kLanes;
  static constexpr int kVectors = Base::kVectors;

  // One plane of one block of a panel, as it is stored.
  template <class Policy>
  struct PackedPlane {
    const BlockPlace& block;
    int index;
    const Factors& factors;

    [[nodiscard]] MOERUN_TIER Words quad(int q, int vector) const {
      return Policy::quad(block, index, q, vector);
    }
  };

  // The same, ready to multiply.
  template <int kCount>
  struct Plane {
    Words quads[kCount][kVectors];
    Factors factors;

    [[nodiscard]] MOERUN_TIER Words quad(int q, int vector) const { return quads[q][vector]; }
  };

  // Multiplies kWidth vectors of a block's index-th plane, from the `first` on, by kCount inputs,
  // and adds the products to their rows of `sums`.
  template <class Sum, int kWidth, int kCount>
  MOERUN_TIER static void multiply_plane(const auto& plane, int index, int first,
                                         const InputBlock* const* inputs, std::int64_t block,
                                         float* sums) {
    Dots dots[kCount][kWidth];
    for (int i = 0; i < kCount; ++i) {
      for (int v = 0; v < kWidth; ++v) {
        dots[i][v] = Sum::start(inputs[i][block], index);
      }
    }
#pragma GCC unroll 8
    for (int q = 0; q < Sum::kPlaneQuads; ++q) {
      const int column = 4 * (Sum::first_quad(index) + q);
      for (int i = 0; i < kCount; ++i) {
        const Words codes = Simd::repeat_word(&inputs[i][block].codes[column]);
        for (int v = 0; v < kWidth; ++v) {
          dots[i][v] = Simd::add_products(dots[i][v], plane.quad(q, first + v), codes);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) {
      const float input_scale = inputs[i][block].scale;
      const auto input_sum = Sum::input_sum(inputs[i][block], index);
      for (int v = 0; v < kWidth; ++v) {
        float* const out = sums + i * kPanelRows + (first + v) * kLanes;
        const Floats scale = plane.factors.scales[first + v] * input_scale;
        Floats sum = Base::load(out) + Simd::to_floats(dots[i][v]) * scale;
        if (Sum::has_bias(index)) {
          sum += plane.factors.biases[first + v] * input_sum;
        }
        Base::store(out, sum);
      }
    }
  }

  // For so few inputs that the weights go from memory through registers alone.
  template <class Policy, int kCount>
  [[gnu::flatten]] MOERUN_TIER static void stream(const PanelProduct<InputBlock>& product) {
    using Sum = typename Policy::Sum;
    constexpr int kWidth = std::min(kVectors, 4);
    Reader<Policy> reader(product);
    const InputBlock* inputs[kCount];
    std::copy_n(product.inputs.begin(), kCount, inputs);
    float* const sums = product.sums;
    const int blocks = ceil_div(product.last_column, kBlockColumns);
    for (int block = 0; block < blocks; ++block) {
      reader.request(kStrandAhead / kCodeStep);
      reader.next_block();
#pragma GCC unroll 1
      for (int first = 0; first < kVectors; first += kWidth) {
#pragma GCC unroll 4
        for (int index = 0; index < Sum::kPlanes; ++index) {
          const PackedPlane<Policy> plane{reader.block(), index, reader.factors(index)};
          multiply_plane<Sum, kWidth, kCount>(plane, index, first, inputs, block, sums);
        }
      }
    }
  }

  // A few blocks, unpacked once for all the inputs.
  template <class Sum>
  struct Unpacked {
    static constexpr int kMostBlocks = 8 / Sum::kLevels;
    Plane<Sum::kPlaneQuads> planes[kMostBlocks][Sum::kPlanes];
    int first_block;
    int blocks;
  };

  // Takes the first kCount inputs, or all if they are fewer.
  template <class Sum, int kCount>
  [[gnu::flatten, gnu::noinline]] MOERUN_TIER static void multiply_held(
      const Unpacked<Sum>& unpacked, std::span<const InputBlock* const> inputs, float* sums) {
    if constexpr (kCount > 1) {
      if (inputs.size() < kCount) {
        return multiply_held<Sum, kCount - 1>(unpacked, inputs, sums);
      }
    }
    const InputBlock* starts[kCount];
    for (int i = 0; i < kCount; ++i) {
      starts[i] = inputs[i] + unpacked.first_block;
    }
    const int blocks = unpacked.blocks;
#pragma GCC unroll 1
    for (int first = 0; first < kVectors; first += Simd::kHeldVectors) {
      for (int block = 0; block < blocks; ++block) {
#pragma GCC unroll 4
        for (int index = 0; index < Sum::kPlanes; ++index) {
          multiply_plane<Sum, Simd::kHeldVectors, kCount>(unpacked.planes[block][index], index,
                                                          first, starts, block, sums);
        }
      }
    }
  }

  template <class Policy, class Sum = typename Policy::Sum>
  MOERUN_TIER static void unpack(const Reader<Policy>& reader, Plane<Sum::kPlaneQuads>* planes) {
    const BlockPlace block = reader.block();
#pragma GCC unroll 1
    for (int v = 0; v < kVectors; ++v) {
      for (int index = 0; index < Sum::kPlanes; ++index) {
        planes[index].factors.scales[v] = reader.factors(index).scales[v];
        if (Sum::has_bias(index)) {
          planes[index].factors.biases[v] = reader.factors(index).biases[v];
        }
      }
#pragma GCC unroll 8
      for (int q = 0; q < kQuads; ++q) {
        // Both levels come before either is stored, so that they share their work.
        const int first = q / Sum::kPlaneQuads * Sum::kLevels;
        Words levels[Sum::kLevels];
        for (int level = 0; level < Sum::kLevels; ++level) {
          levels[level] = Policy::quad(block, first + level, q % Sum::kPlaneQuads, v);
        }
        for (int level = 0; level < Sum::kLevels; ++level) {
          planes[first + level].quads[q % Sum::kPlaneQuads][v] = levels[level];
        }
      }
    }
  }

  // Requests the next blocks a little at a time: all at once, it would stall the arithmetic.
  template <class Sum>
  MOERUN_TIER static void multiply_all(const Unpacked<Sum>& unpacked,
                                       const PanelProduct<InputBlock>& product,
                                       const auto& reader) {
    const int count = static_cast<int>(product.inputs.size());
    for (int first = 0, requested = 0; first < count; first += Simd::kHeldInputs) {
      const int end = std::min(first + Simd::kHeldInputs, count);
      for (; requested * count < Unpacked<Sum>::kMostBlocks * end; ++requested) {
        reader.request(requested);
      }
      multiply_held<Sum, Simd::kHeldInputs>(unpacked, product.inputs.subspan(first),
                                            product.sums + first * kPanelRows);
    }
  }

  template <class Policy>
  [[gnu::noinline]] MOERUN_TIER static void multiply_as(const PanelProduct<InputBlock>& product) {
    if constexpr (Policy::kStreams) {
      if (product.inputs.size() <= 2) {
        return product.inputs.size() == 1 ? stream<Policy, 1>(product) : stream<Policy, 2>(product);
      }
    }
    Reader<Policy> reader(product);
    using Sum = typename Policy::Sum;
    const int blocks = ceil_div(product.last_column, kBlockColumns);
    Unpacked<Sum> unpacked;
    for (unpacked.first_block = 0; unpacked.first_block < blocks;
         unpacked.first_block += unpacked.blocks) {
      unpacked.blocks = std::min(Unpacked<Sum>::kMostBlocks, blocks - unpacked.first_block);
      for (int block = 0; block < unpacked.blocks; ++block) {
        reader.next_block();
        unpack<Policy>(reader, unpacked.planes[block]);
      }
      multiply_all(unpacked, product, reader);
    }
  }

  static void multiply(const PanelProduct<InputBlock>& product) {
    Formats::with_policy(product.format,
                         [&]<class Policy>(Policy) { multiply_as<Policy>(product); });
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
      Dots halves[2]{};
      for (int q = 0; q < kQuads; ++q) {
        Dots& half = halves[q / (kQuads / 2)];
        half =
            Simd::add_products(half, Words{} + kEachByte, Simd::repeat_word(&block.codes[4 * q]));
      }
      const Dots sums = halves[0] + halves[1];
      block.scale = float_from_bits(largest) * (1.0F / 127);
      block.sum = block.scale * Simd::to_floats(sums)[0];
      block.correction = reinterpret_cast<Words>(-sums * kRaise)[0];
      block.first_half_correction = reinterpret_cast<Words>(-halves[0] * kRaise)[0];
      values += kBlockColumns;
    }
  }
};

template <class Simd>
constexpr Kernels kKernelsOf{CodeKernels<Simd>::multiply,       FloatKernels<Simd>::multiply,
                             CodeKernels<Simd>::quantize,       FloatKernels<Simd>::activate,
                             FloatKernels<Simd>::absorb_scores, FloatKernels<Simd>::multiply_add,
                             FloatKernels<Simd>::silu,          FloatKernels<Simd>::advance_state};

}  // namespace moerun::cpu
