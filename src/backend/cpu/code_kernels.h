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
  using GroupFactors = typename Formats::GroupFactors;
  template <int kBits>
  using Affine = typename Formats::template Affine<kBits>;
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;
  using Dots = typename Simd::Dots;
  static constexpr int kLanes = Base::kLanes;
  static constexpr int kVectors = Base::kVectors;

  // One plane of one block of a panel, as it is stored.
  template <class Policy>
  struct PackedPlane {
    BlockWords words;
    int index;
    const GroupFactors& factors;

    [[nodiscard]] MOERUN_TIER Words quad(int q, int vector) const {
      return Policy::quad({words.first + vector * sizeof(Words), words.stride}, q, index);
    }
  };

  // The same, ready to multiply.
  struct Plane {
    Words quads[kQuads][kVectors];
    GroupFactors factors;

    [[nodiscard]] MOERUN_TIER Words quad(int q, int vector) const { return quads[q][vector]; }
  };

  // Walks through a panel's blocks.
  template <class Policy>
  class Reader {
   public:
    explicit Reader(const PanelProduct<InputBlock>& product)
        : next_{product.panel.start, product.panel.stride},
          scales_(product.panel.scales),
          type_(product.format.type),
          group_blocks_(ceil_div(product.format.group, kBlockColumns)) {}

    MOERUN_TIER void next_block() {
      if (blocks_left_-- == 0) {
        prefetch<2 * kCacheLine>(scales_ + kScalesAhead);  // A group of 16-bit scales and biases.
        scales_ = Policy::read_factors(type_, scales_, factors_);
        blocks_left_ = group_blocks_ - 1;
      }
      next_.first += kCodeStep;
    }

    [[nodiscard]] PackedPlane<Policy> plane(int index) const {
      return {{next_.first - kCodeStep, next_.stride}, index, factors_[index]};
    }

    // Requests the block that is this many after the next.
    [[gnu::always_inline]] void request(int ahead) const {
      for (int word = 0; word < Policy::kBits; ++word) {
        prefetch<kCodeStep>(next_.from(word).first + ahead * kCodeStep);
      }
    }

   private:
    BlockWords next_;
    const std::uint8_t* scales_;  // Of the next group.
    FloatType type_;
    int group_blocks_;
    int blocks_left_ = 0;  // In the current group.
    GroupFactors factors_[Policy::Sum::kPlanes]{};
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
        dots[i][v] = Sum::start(inputs[i][block]);
      }
    }
#pragma GCC unroll 8
    for (int q = 0; q < kQuads; ++q) {
      for (int i = 0; i < kCount; ++i) {
        const Words codes = Simd::repeat_word(&inputs[i][block].codes[4 * q]);
        for (int v = 0; v < kWidth; ++v) {
          dots[i][v] = Simd::add_products(dots[i][v], plane.quad(q, first + v), codes);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) {
      const float input_scale = inputs[i][block].scale;
      const float input_sum = inputs[i][block].sum;
      for (int v = 0; v < kWidth; ++v) {
        float* const out = sums + i * kPanelRows + (first + v) * kLanes;
        const Floats scale = plane.factors.scales[first + v] * input_scale;
        Floats sum = Base::load(out) + Simd::to_floats(dots[i][v]) * scale;
        if (Sum::kBiased && index == 0) {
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
#pragma GCC unroll 2
        for (int index = 0; index < Sum::kPlanes; ++index) {
          multiply_plane<Sum, kWidth, kCount>(reader.plane(index), index, first, inputs, block,
                                              sums);
        }
      }
    }
  }

  // A few blocks, unpacked once for all the inputs.
  template <class Sum>
  struct Chunk {
    static constexpr int kMostBlocks = 8 / Sum::kPlanes;
    Plane planes[kMostBlocks][Sum::kPlanes];
    int first_block;
    int blocks;
  };

  // Takes the first kCount inputs, or all if they are fewer.
  template <class Sum, int kCount>
  [[gnu::flatten, gnu::noinline]] MOERUN_TIER static void multiply_chunk(
      const Chunk<Sum>& chunk, std::span<const InputBlock* const> inputs, float* sums) {
    if constexpr (kCount > 1) {
      if (inputs.size() < kCount) {
        return multiply_chunk<Sum, kCount - 1>(chunk, inputs, sums);
      }
    }
    const InputBlock* starts[kCount];
    for (int i = 0; i < kCount; ++i) {
      starts[i] = inputs[i] + chunk.first_block;
    }
    const int blocks = chunk.blocks;
#pragma GCC unroll 1
    for (int first = 0; first < kVectors; first += Simd::kTileVectors) {
      for (int block = 0; block < blocks; ++block) {
#pragma GCC unroll 2
        for (int index = 0; index < Sum::kPlanes; ++index) {
          multiply_plane<Sum, Simd::kTileVectors, kCount>(chunk.planes[block][index], index, first,
                                                          starts, block, sums);
        }
      }
    }
  }

  template <class Policy>
  MOERUN_TIER static void unpack(const PackedPlane<Policy>& packed, Plane& plane) {
#pragma GCC unroll 1
    for (int v = 0; v < kVectors; ++v) {
      plane.factors.scales[v] = packed.factors.scales[v];
      if (Policy::Sum::kBiased && packed.index == 0) {
        plane.factors.biases[v] = packed.factors.biases[v];
      }
#pragma GCC unroll 8
      for (int q = 0; q < kQuads; ++q) {
        plane.quads[q][v] = packed.quad(q, v);
      }
    }
  }

  // Requests the next chunk a little at a time: all at once, it would stall the arithmetic.
  template <class Sum>
  MOERUN_TIER static void multiply_tiles(const Chunk<Sum>& chunk,
                                         const PanelProduct<InputBlock>& product,
                                         const auto& reader) {
    const int count = static_cast<int>(product.inputs.size());
    for (int first = 0, requested = 0; first < count; first += Simd::kTileInputs) {
      const int end = std::min(first + Simd::kTileInputs, count);
      for (; requested * count < Chunk<Sum>::kMostBlocks * end; ++requested) {
        reader.request(requested);
      }
      multiply_chunk<Sum, Simd::kTileInputs>(chunk, product.inputs.subspan(first),
                                             product.sums + first * kPanelRows);
    }
  }

  template <class Policy>
  [[gnu::noinline]] MOERUN_TIER static void multiply_as(const PanelProduct<InputBlock>& product) {
    if (product.inputs.size() == 1) {
      return stream<Policy, 1>(product);
    }
    if (product.inputs.size() == 2) {
      return stream<Policy, 2>(product);
    }
    Reader<Policy> reader(product);
    using Sum = typename Policy::Sum;
    const int blocks = ceil_div(product.last_column, kBlockColumns);
    Chunk<Sum> chunk;
    for (chunk.first_block = 0; chunk.first_block < blocks; chunk.first_block += chunk.blocks) {
      chunk.blocks = std::min(Chunk<Sum>::kMostBlocks, blocks - chunk.first_block);
      for (int block = 0; block < chunk.blocks; ++block) {
        reader.next_block();
#pragma GCC unroll 2
        for (int index = 0; index < Sum::kPlanes; ++index) {
          unpack(reader.plane(index), chunk.planes[block][index]);
        }
      }
      multiply_tiles(chunk, product, reader);
    }
  }

  MOERUN_TIER static void multiply(const PanelProduct<InputBlock>& product) {
    if (product.format.encoding == Encoding::mxfp4) {
      return multiply_as<typename Formats::Mxfp4>(product);
    }
    if (product.format.encoding == Encoding::nvfp4) {
      return multiply_as<typename Formats::Nvfp4>(product);
    }
    switch (product.format.bits) {
      case 2:
        return multiply_as<Affine<2>>(product);
      case 3:
        return multiply_as<Affine<3>>(product);
      case 4:
        return multiply_as<Affine<4>>(product);
      case 5:
        return multiply_as<Affine<5>>(product);
      case 6:
        return multiply_as<Affine<6>>(product);
      default:
        return multiply_as<Affine<8>>(product);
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
      Dots sums{};
      for (int q = 0; q < kQuads; ++q) {
        sums = Simd::add_products(sums, Words{} + Formats::kEachByte,
                                  Simd::repeat_word(&block.codes[4 * q]));
      }
      block.scale = float_from_bits(largest) * (1.0F / 127);
      block.sum = block.scale * Simd::to_floats(sums)[0];
      block.mxfp4_correction = reinterpret_cast<Words>(-sums * kMxfp4Offset)[0];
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
