// Two ways for a warp to multiply bundles of tiles by one row of the input. Each has:
//
//   copied_vector()                      which eight inputs of a bundle a lane brings to its place
//   add(weights, format, input, tiles)   takes the first bundle of so many tiles
//   total()                              in lanes 2i and 2i + 1, the sum of the strip's row i
#pragma once

#include "backend/gpu/kernels/common/ptx.cuh"
#include "backend/gpu/kernels/common/sm90.cuh"
#include "backend/gpu/kernels/formats/decoders.cuh"
#include "backend/gpu/kernels/products/product.cuh"

namespace moerun::gpu::tensor {

// Unpacks the weights. The even columns of the B operand all carry an even step's inputs, and the
// odd ones the next step's. So one load serves a tile, and every lane gets its rows' whole sums.
template <class Decoder>
class SumsOfWeights {
  static constexpr int kBundle = Decoder::kBundleTiles;

 public:
  __device__ static int copied_vector() { return lane_index(); }

  __device__ void add(const std::uint8_t* weights, const TileFormat& format, std::uint32_t input,
                      int tiles) {
    if (kBundle > 1 && __builtin_expect(tiles < kBundle, 0)) {
      // The tiles past the last become zeros, so that the others need no test.
      clear(input + tiles * kTileColumns * sizeof(Bf16),
            input + kBundle * kTileColumns * sizeof(Bf16));
      const std::uint32_t start = shared_address(weights);
      clear(start + tiles * Decoder::kMaxTileBytes, start + kBundle * Decoder::kMaxTileBytes);
      publish_shared();
      __syncwarp();
    }
    const int vector = lane_index() / 16 * 4 + lane_index() % 2 * 2 + lane_index() / 8 % 2;
#pragma unroll
    for (int tile = 0; tile < kBundle; ++tile) {
      const typename Decoder::Share share = Decoder::load_from_span(weights, tile, format);
      std::uint32_t b[4];
      load_matrices(b, input + (8 * tile + vector) * 16);
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) {
        std::uint32_t a[4];
        Decoder::unpack(share, format, step, a);
        mma(sums_[step % 2], a, b[step / 2 * 2], b[step / 2 * 2 + 1]);
      }
    }
  }

  __device__ float total() const {
    const float sum = lane_index() % 4 < 2 ? sums_[0][0] + sums_[1][1] : sums_[0][2] + sums_[1][3];
    return sum * Decoder::kFactor;
  }

 private:
  __device__ static void clear(std::uint32_t begin, std::uint32_t end) {
#pragma unroll 1
    for (std::uint32_t at = begin + lane_index() * 16; at < end; at += kWarpVectorBytes) {
      *in_shared<uint4>(at) = {};
    }
  }

  float sums_[2][4] = {};  // Of even and odd steps.
};

// The tensor cores multiply the codes as they are, and scales apply to the sums. Column c of the B
// operand is the input of the bundle's c-th half of a tile. So of a product with tile t, lanes
// 4g + t get the sums that count, and only they need that tile's scales.
template <class Decoder>
class SumsOfCodes {
  static constexpr int kBundle = Decoder::kBundleTiles;
  static constexpr int kHalves = 2 * kBundle;  // Of tiles, in a bundle.
  static constexpr int kGroups = Decoder::kGroups < 2 ? 2 : Decoder::kGroups;
  static constexpr int kGroupSteps = kTileSteps / kGroups;
  // Codes are tiny numbers, so inputs are raised to keep their products in range.
  static constexpr float kInputFactor = 0x1p96F;

 public:
  // They then lie as load_matrices reads them.
  __device__ static int copied_vector() {
    return lane_index() % kHalves * 4 + lane_index() / kHalves;
  }

  __device__ void add(const std::uint8_t* weights, const TileFormat& format, std::uint32_t input,
                      int tiles) {
    std::uint32_t b[4];
    load_matrices(b, input + (lane_index() / 8 * kHalves + lane_index() % kHalves) * 16);
#pragma unroll
    for (std::uint32_t& pair : b) {
      pair = multiply_pairs(pair, constant_pair(kInputFactor));
    }

    // Each tile meets its own columns alone, so all can add to the same sums.
    float of_groups[kGroups][4] = {};
#pragma unroll
    for (int tile = 0; tile < kBundle; ++tile) {
      const auto codes = Decoder::load_from_span(weights, tile, format).codes;
      const bool is_own = lane_index() / 8 % kBundle == tile;
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) {
        mma(of_groups[step / kGroupSteps],
            {codes.pair(step, 0), codes.pair(step, 1), codes.pair(step, 2), codes.pair(step, 3)},
            is_own ? b[step % 2 * 2] : 0, is_own ? b[step % 2 * 2 + 1] : 0);
      }
    }

    // A bias multiplies the sum of its group's inputs.
    float totals[kGroups / 2][4] = {};
#pragma unroll
    for (int step = 0; step < 2 && Decoder::kHasBias; ++step) {
      const std::uint32_t ones = constant_pair(1);
      mma(totals[step / kGroupSteps], {ones, ones, ones, ones}, b[2 * step], b[2 * step + 1]);
    }

    // The scales.
    const int t = lane_index() % 4;
    const auto scales = Decoder::load_from_span(weights, t % kBundle, format).scales;
    float2 more = sums_;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float2 scale = Decoder::scale_of_rows(scales, group * kGroupSteps);
      const float* own = of_groups[group] + group * 2 / kGroups;
      more = {fmaf(own[0], scale.x, more.x), fmaf(own[2], scale.y, more.y)};
      if constexpr (Decoder::kHasBias) {
        const float2 bias = Decoder::bias_of_rows(scales, format, group * kGroupSteps);
        const float total = totals[group % (kGroups / 2)][group * 2 / kGroups];
        more = {fmaf(total, bias.x, more.x), fmaf(total, bias.y, more.y)};
      }
    }
    sums_ = t < min(tiles, kBundle) ? more : sums_;
  }

  __device__ float total() const {
    return sum_of_own_row(sums_) * (Decoder::kFactor / kInputFactor);
  }

 private:
  float2 sums_ = {};
};

}  // namespace moerun::gpu::tensor
