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

  // The index-th four columns of a block's fields of kBits, one to a byte.
  template <int kBits>
  MOERUN_TIER static Words fields(const std::uint8_t* words, int index) {
    constexpr int kPerByte = 8 / kBits;
    const auto word = Base::template load<Words>(words + index / kPerByte * kWordStride);
    return (word >> (index % kPerByte * kBits)) & (0x01010101U * ((1U << kBits) - 1));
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

    MOERUN_TIER static Shorts start(const InputBlock&) { return Shorts{}; }
  };

  template <int kCount>
  struct RaisedPlanes {
    static constexpr int kPlanes = kCount;
    static constexpr bool kBiased = false;

    // The raised values can overflow a sum on the way, but with this start it wraps back.
    MOERUN_TIER static Shorts start(const InputBlock& input) {
      return reinterpret_cast<Shorts>(Simd::repeat_word(input.mxfp4_correction.data()));
    }
  };

  // A format is a policy, which makes a block a sum of planes. `read_factors` reads those of each
  // plane from the start of a group, and returns its codes. `quad` gives four columns of each row
  // of a plane, as bytes so small that sixteen products fit 16 bits.
  template <int kCodeBits>
  struct Affine {
    static constexpr int kBits = kCodeBits;
    using Sum = BiasedPlanes<(kBits > 4 ? 2 : 1)>;  // The second has the bits above the fourth.

    MOERUN_TIER static const std::uint8_t* read_factors(FloatType type, const std::uint8_t* bytes,
                                                        GroupFactors* factors) {
      const int size = kPanelRows * bytes_of(type);
      Base::load_rows(type, bytes, factors[0].scales);
      Base::load_rows(type, bytes + size, factors[0].biases);
      if constexpr (kBits > 4) {
        for (int v = 0; v < kVectors; ++v) {
          factors[1].scales[v] = factors[0].scales[v] * 16;
        }
      }
      return bytes + 2 * size;
    }

    MOERUN_TIER static Words quad(const std::uint8_t* words, int index, int plane) {
      if constexpr (kBits == 8) {
        return fields<4>(words, 2 * index + plane);
      } else if constexpr (kBits > 4) {
        return plane == 0 ? fields<4>(words, index)
                          : fields<kBits - 4>(words + 4 * kWordStride, index);
      } else if constexpr (kBits == 3) {
        return fields<2>(words, index) | fields<1>(words + 2 * kWordStride, index) << 2;
      } else {
        return fields<kBits>(words, index);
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

    MOERUN_TIER static Words quad(const std::uint8_t* words, int index, int /*plane*/) {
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
        factors[v / kVectors].scales[v % kVectors] =
            Base::from_e4m3(Simd::load_bytes(bytes + v * kLanes)) * 0.5F;
      }
      return bytes + 2 * kPanelRows;
    }

    MOERUN_TIER static Words quad(const std::uint8_t* words, int index, int plane) {
      return index / (kQuads / 2) == plane ? Mxfp4::quad(words, index, 0)
                                           : Words{} + 0x01010101U * kMxfp4Offset;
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
          group_blocks_(ceil_div(product.format.group, kBlockColumns)) {}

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
        plane.factors.scales[v] = factors_[index].scales[v];
        if constexpr (Policy::Sum::kBiased) {
          plane.factors.biases[v] = factors_[0].biases[v];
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
    GroupFactors factors_[Policy::Sum::kPlanes]{};
  };

  // Adds the products of a block's index-th plane and kCount inputs to their sums.
  template <class Sum, int kCount>
  MOERUN_TIER static void multiply_plane(const Plane& plane, int index,
                                         const InputBlock* const* inputs, std::int64_t block,
                                         float* sums, std::int64_t stride) {
    Shorts pairs[kCount][kVectors];
    for (int i = 0; i < kCount; ++i) {
      for (int v = 0; v < kVectors; ++v) {
        pairs[i][v] = Sum::start(inputs[i][block]);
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
        if (Sum::kBiased && index == 0) {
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
    const int blocks = ceil_div(product.last_column, kBlockColumns);
    for (int block = 0; block < blocks; ++block) {
      reader.next_block();
#pragma GCC unroll 2
      for (int index = 0; index < Policy::Sum::kPlanes; ++index) {
        Plane plane;
        reader.unpack(index, plane);
        multiply_plane<typename Policy::Sum, kCount>(plane, index, inputs, block, sums[0],
                                                     kPanelRows);
      }
    }
    for (int i = 0; i < kCount; ++i) {
      std::memcpy(product.sums + i * product.sums_stride, sums[i], sizeof sums[i]);
    }
  }

  // A few blocks, unpacked once for all the inputs.
  template <class Sum>
  struct Chunk {
    static constexpr int kMostBlocks = 4;
    Plane planes[kMostBlocks][Sum::kPlanes];
    int first_block;
    int blocks;
  };

  // Takes kCount inputs at a time, and fewer at the end.
  template <class Sum, int kCount>
  [[gnu::flatten, gnu::noinline]] MOERUN_TIER static void multiply_chunk(
      const Chunk<Sum>& chunk, std::span<const InputBlock* const> inputs, float* sums,
      std::int64_t stride) {
    for (; inputs.size() >= kCount; inputs = inputs.subspan(kCount), sums += kCount * stride) {
      const InputBlock* starts[kCount];
      for (int i = 0; i < kCount; ++i) {
        starts[i] = inputs[i] + chunk.first_block;
      }
      for (int block = 0; block < chunk.blocks; ++block) {
#pragma GCC unroll 2
        for (int index = 0; index < Sum::kPlanes; ++index) {
          multiply_plane<Sum, kCount>(chunk.planes[block][index], index, starts, block, sums,
                                      stride);
        }
      }
    }
    if constexpr (kCount > 1) {
      if (!inputs.empty()) {
        multiply_chunk<Sum, kCount - 1>(chunk, inputs, sums, stride);
      }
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
          reader.unpack(index, chunk.planes[block][index]);
        }
      }
      // Half of the sixteen registers hold sums.
      multiply_chunk<Sum, 8 / kVectors>(chunk, product.inputs, product.sums, product.sums_stride);
    }
  }

  MOERUN_TIER static void multiply(const PanelProduct<InputBlock>& product) {
    if (product.format.encoding == Encoding::mxfp4) {
      return multiply_as<Mxfp4>(product);
    }
    if (product.format.encoding == Encoding::nvfp4) {
      return multiply_as<Nvfp4>(product);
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
constexpr Kernels kKernelsOf{CodeKernels<Simd>::multiply,       FloatKernels<Simd>::multiply,
                             CodeKernels<Simd>::quantize,       FloatKernels<Simd>::activate,
                             FloatKernels<Simd>::absorb_scores, FloatKernels<Simd>::multiply_add,
                             FloatKernels<Simd>::silu,          FloatKernels<Simd>::advance_state};

}  // namespace moerun::cpu
