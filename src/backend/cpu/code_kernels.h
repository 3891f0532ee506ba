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
      // A scale is a float's exponent. The half undoes the doubling of the values.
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

  // One plane of one block of a panel, ready to multiply.
  struct Plane {
    Words quads[kQuads][kVectors];
    GroupFactors factors;
  };

  // Walks through a panel's blocks.
  template <class Policy>
  class Reader {
   public:
    explicit Reader(const PanelProduct<InputBlock>& product)
        : end_(product.panel),
          type_(product.format.type),
          group_blocks_(product.format.group / kBlockColumns) {}

    MOERUN_TIER void next_block() {
      if (blocks_left_-- == 0) {
        __builtin_prefetch(end_ + kPrefetchBytes);
        end_ = Policy::read_factors(type_, end_, factors_);
        blocks_left_ = group_blocks_ - 1;
      }
      for (int line = 0; line < kBlockBytes; line += 64) {
        __builtin_prefetch(end_ + kPrefetchBytes + line);
      }
      end_ += kBlockBytes;
    }

    MOERUN_TIER void unpack(int index, Plane& plane) const {
      for (int v = 0; v < kVectors; ++v) {
        plane.factors.scales[v] = factors_.scales[v] * static_cast<float>(1 << (4 * index));
        if constexpr (Policy::kBiased) {
          plane.factors.biases[v] = factors_.biases[v];
        }
      }
#pragma GCC unroll 8
      for (int q = 0; q < kQuads; ++q) {
        for (int v = 0; v < kVectors; ++v) {
          plane.quads[q][v] = Policy::quad(end_ - kBlockBytes + v * sizeof(Words), q, index);
        }
      }
    }

   private:
    static constexpr int kBlockBytes = kPanelRows * kBlockColumns * Policy::kBits / 8;

    const std::uint8_t* end_;  // Of the current block.
    FloatType type_;
    int group_blocks_;
    int blocks_left_ = 0;  // In its group.
    GroupFactors factors_{};
  };

  // Adds the products of a block's index-th plane and kCount inputs to their sums.
  template <class Policy, int kCount>
  MOERUN_TIER static void multiply_plane(const Plane& plane, int index,
                                         const InputBlock* const* inputs, std::int64_t block,
                                         float* sums, std::int64_t stride) {
    Shorts pairs[kCount][kVectors];
    for (int i = 0; i < kCount; ++i) {
      for (int v = 0; v < kVectors; ++v) {
        pairs[i][v] = Policy::start(inputs[i][block]);
      }
    }
#pragma GCC unroll 8
    for (int q = 0; q < kQuads; ++q) {
      for (int i = 0; i < kCount; ++i) {
        const Words codes = Simd::repeat_word(&inputs[i][block].codes[4 * q]);
        for (int v = 0; v < kVectors; ++v) {
          pairs[i][v] = Simd::add_products(pairs[i][v], plane.quads[q][v], codes);
        }
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < kCount; ++i) {
      const float input_scale = inputs[i][block].scale;
      const float input_sum = inputs[i][block].sum;
      for (int v = 0; v < kVectors; ++v) {
        float* const out = sums + i * stride + v * kLanes;
        const Floats scale = plane.factors.scales[v] * input_scale;
        Floats sum = Base::load(out) + Simd::add_pairs(pairs[i][v]) * scale;
        if (Policy::kBiased && index == 0) {
          sum += plane.factors.biases[v] * input_sum;
        }
        Base::store(out, sum);
      }
    }
  }

  // For so few inputs that the weights go from memory through registers alone.
  template <class Policy, int kCount>
  [[gnu::flatten]] MOERUN_TIER static void stream(const PanelProduct<InputBlock>& product) {
    Reader<Policy> reader(product);
    const InputBlock* inputs[kCount];
    float sums[kCount][kPanelRows];
    for (int i = 0; i < kCount; ++i) {
      inputs[i] = product.inputs[i];
      std::memcpy(sums[i], product.sums + i * product.sums_stride, sizeof sums[i]);
    }
    for (int block = 0; block < product.last_column / kBlockColumns; ++block) {
      reader.next_block();
#pragma GCC unroll 2
      for (int index = 0; index < Policy::kPlanes; ++index) {
        Plane plane;
        reader.unpack(index, plane);
        multiply_plane<Policy, kCount>(plane, index, inputs, block, sums[0], kPanelRows);
      }
    }
    for (int i = 0; i < kCount; ++i) {
      std::memcpy(product.sums + i * product.sums_stride, sums[i], sizeof sums[i]);
    }
  }

  // A few blocks, unpacked once for all the inputs.
  template <class Policy>
  struct Chunk {
    static constexpr int kMostBlocks = 4;
    Plane planes[kMostBlocks][Policy::kPlanes];
    int first_block;
    int blocks;
  };

  // Takes kCount inputs at a time, and fewer at the end.
  template <class Policy, int kCount>
  [[gnu::flatten, gnu::noinline]] MOERUN_TIER static void multiply_chunk(
      const Chunk<Policy>& chunk, std::span<const InputBlock* const> inputs, float* sums,
      std::int64_t stride) {
    for (; inputs.size() >= kCount; inputs = inputs.subspan(kCount), sums += kCount * stride) {
      const InputBlock* starts[kCount];
      for (int i = 0; i < kCount; ++i) {
        starts[i] = inputs[i] + chunk.first_block;
      }
      for (int block = 0; block < chunk.blocks; ++block) {
#pragma GCC unroll 2
        for (int index = 0; index < Policy::kPlanes; ++index) {
          multiply_plane<Policy, kCount>(chunk.planes[block][index], index, starts, block, sums,
                                         stride);
        }
      }
    }
    if constexpr (kCount > 1) {
      if (!inputs.empty()) {
        multiply_chunk<Policy, kCount - 1>(chunk, inputs, sums, stride);
      }
    }
  }

  template <class Policy>
  MOERUN_TIER static void multiply_as(const PanelProduct<InputBlock>& product) {
    if (product.inputs.size() == 1) {
      return stream<Policy, 1>(product);
    }
    if (product.inputs.size() == 2) {
      return stream<Policy, 2>(product);
    }
    Reader<Policy> reader(product);
    const int blocks = product.last_column / kBlockColumns;
    Chunk<Policy> chunk;
    for (chunk.first_block = 0; chunk.first_block < blocks; chunk.first_block += chunk.blocks) {
      chunk.blocks = std::min(Chunk<Policy>::kMostBlocks, blocks - chunk.first_block);
      for (int block = 0; block < chunk.blocks; ++block) {
        reader.next_block();
        for (int index = 0; index < Policy::kPlanes; ++index) {
          reader.unpack(index, chunk.planes[block][index]);
        }
      }
      // Half of the sixteen registers hold sums.
      multiply_chunk<Policy, 8 / kVectors>(chunk, product.inputs, product.sums,
                                           product.sums_stride);
    }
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
        pairs =
            Simd::add_products(pairs, Words{} + 0x01010101, Simd::repeat_word(&block.codes[4 * q]));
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
