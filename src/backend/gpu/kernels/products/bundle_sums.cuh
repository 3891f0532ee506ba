// Two ways for a warp to multiply bundles of tiles by one row of the input. Each has:
//
//   copied_vector()                      which eight inputs of a bundle a lane brings to its place
//   add(weights, format, input, tiles)   takes the first bundle of so many tiles
//   total()                              the sums of the lane's two rows, which each group of four
//                                        lanes has yet to add up
#pragma once

#include "backend/gpu/kernels/common/ptx.cuh"
#include "backend/gpu/kernels/formats/decoders.cuh"

namespace moerun::gpu::tensor {

// Unpacks the weights. Lane 4g + t holds inputs 8g + 2t and the next, so one load serves a tile:
// column g of the B operand carries the tile's inputs 8g to 8g + 7, in the half where step g / 2
// expects them. Each step has its own sums, of which columns 2 step and 2 step + 1 count.
template <class Decoder>
class SumsOfWeights {
  static constexpr int kBundle = Decoder::kBundleTiles;

 public:
  __device__ static int copied_vector() { return lane_index(); }

  // Past the `tiles` that are left, the last one is repeated, with inputs of zero.
  __device__ void add(const std::uint8_t* weights, const TileFormat& format, std::uint32_t input,
                      int tiles) {
    const bool is_first_half = lane_index() / 4 % 2 == 0;
    typename Decoder::Share shares[kBundle];
#pragma unroll
    for (int i = 0; i < kBundle; ++i) {
      shares[i] = Decoder::load_from_span(weights, i == 0 ? 0 : min(i, tiles - 1), format);
    }
    const auto* pairs = in_shared<std::uint32_t>(input + lane_index() * 4);
#pragma unroll
    for (int i = 0; i < kBundle; ++i) {
      const std::uint32_t pair = i == 0 || i < tiles ? pairs[i * kWarpLanes] : 0;
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) {
        std::uint32_t a[4];
        Decoder::unpack(shares[i], format, step, a);
        mma(sums_[step], a, is_first_half ? pair : 0, is_first_half ? 0 : pair);
      }
    }
  }

  __device__ float2 total() const {
    const bool is_odd = lane_index() % 2 == 1;
    const bool is_upper = lane_index() % 4 >= 2;
    const auto own = [&](int i) {
      const float lower = is_odd ? sums_[1][i] + sums_[1][i + 1] : sums_[0][i] + sums_[0][i + 1];
      const float upper = is_odd ? sums_[3][i] + sums_[3][i + 1] : sums_[2][i] + sums_[2][i + 1];
      return (is_upper ? upper : lower) * Decoder::kFactor;
    };
    return {own(0), own(2)};
  }

 private:
  float sums_[kTileSteps][4] = {};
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

  __device__ float2 total() const {
    constexpr float kToResult = Decoder::kFactor / kInputFactor;
    return {sums_.x * kToResult, sums_.y * kToResult};
  }

 private:
  float2 sums_ = {};
};

}  // namespace moerun::gpu::tensor
