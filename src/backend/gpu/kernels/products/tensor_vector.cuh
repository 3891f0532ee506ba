// The vector product on tensor cores. Weights whose address is known are copied into shared memory
// before the kernel waits for its input.
#pragma once

#include "backend/gpu/kernels/products/vector_product.cuh"
#include "backend/gpu/kernels/products/weight_ring.cuh"

namespace moerun::gpu::tensor {

__device__ inline RingBarriers* shared_barriers() {
  __shared__ RingBarriers barriers[kMaxSlices];
  return barriers;
}

// One warp's tiles. Their part of the input passes through the ring with them.
template <class Decoder>
class RingSlice {
  using Ring = WeightRing<Decoder, Decoder::kBundleTiles * kTileColumns * sizeof(Bf16)>;

 public:
  static constexpr int kBundle = Ring::kBundle;

  __device__ RingSlice(const VectorProduct& job, int slice, int warp)
      : weights_(job.weights),
        ring_(job.weights.format, job.uses_bulk_copies, kRingBundles,
              dynamic_shared() + warp * job.slice_bytes, shared_barriers()[warp]),
        first_tile_(slice * job.slice_tiles),
        tiles_(min(job.slice_tiles, job.weights.strip_tiles - first_tile_)) {}

  __device__ void aim_at(const Bf16* row) {
    input_ = computed_now(row + first_tile_ * kTileColumns + copied_vector() * 8);
  }

  __device__ void start_weights(int expert, int strip) {
    source_ = weights_.strip_at(expert, strip) + Decoder::bytes_of(first_tile_, weights_.format);
#pragma unroll 1
    for (int bundle = 0; bundle < kRingBundles; ++bundle) {
      copy_weights(bundle);
    }
  }

  __device__ void start_input() const {
#pragma unroll
    for (int bundle = 0; bundle < kRingBundles; ++bundle) {
      copy_input(bundle);
    }
    commit_copies();
  }

  __device__ static void await_input() { wait_for_copies<0>(); }

  __device__ float2 multiply() {
    float2 sums = {};
#pragma unroll 1
    for (int bundle = 0, left = tiles_; left > 0; ++bundle, left -= kBundle) {
      const std::uint8_t* weights = ring_.await(bundle);
      add_bundle(weights, ring_.place(bundle), left, sums);
      if (left > kRingBundles * kBundle) {
        __syncwarp();
        copy_input(bundle + kRingBundles);
        copy_weights(bundle + kRingBundles);
      } else {
        commit_copies();
      }
    }
    __syncwarp();
    constexpr float kToResult = Decoder::kFactor / kInputFactor;
    return {sums.x * kToResult, sums.y * kToResult};
  }

 private:
  static constexpr int kHalves = 2 * kBundle;  // Of tiles, in a bundle.
  static constexpr int kGroups = Decoder::kGroups < 2 ? 2 : Decoder::kGroups;
  static constexpr int kGroupSteps = kTileSteps / kGroups;
  // Codes are tiny numbers, so inputs are raised to keep their products in range.
  static constexpr float kInputFactor = Decoder::kFactor == 1 ? 1 : 0x1p96F;

  // The tensor cores multiply the codes as they are, and scales apply to the sums. Column c of the
  // B operand is the input of the bundle's c-th half of a tile. So of a product with tile t, lanes
  // 4g + t get the sums that count, and only they need that tile's scales.
  __device__ void add_bundle(const std::uint8_t* weights, std::uint32_t input, int tiles,
                             float2& sums) const {
    const TileFormat& format = weights_.format;
    std::uint32_t b[4];
    load_matrices(b, input + (lane_index() / 8 * kHalves + lane_index() % kHalves) * 16);
#pragma unroll
    for (int i = 0; i < 4 && kInputFactor != 1; ++i) {
      b[i] = multiply_pairs(b[i], constant_pair(kInputFactor));
    }
    const int t = lane_index() % 4;

    // The sums of each group of this lane's tile, for its two rows.
    float2 own[kGroups];
#pragma unroll
    for (int tile = 0; tile < kBundle; ++tile) {
      const auto codes = Decoder::load_from_span(weights, tile, format).codes;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        float part[4] = {};
#pragma unroll
        for (int step = group * kGroupSteps; step < (group + 1) * kGroupSteps; ++step) {
          mma(part,
              {codes.pair(step, 0), codes.pair(step, 1), codes.pair(step, 2), codes.pair(step, 3)},
              b[step % 2 * 2], b[step % 2 * 2 + 1]);
        }
        const int half = group * 2 / kGroups;
        if (tile == 0 || tile == t) {
          own[group] = {part[half], part[2 + half]};
        }
      }
    }

    // A bias multiplies the sum of its group's inputs.
    float totals[kGroups / 2][4] = {};
#pragma unroll
    for (int step = 0; step < 2 && Decoder::kHasBias; ++step) {
      const std::uint32_t ones = constant_pair(1);
      mma(totals[step / kGroupSteps], {ones, ones, ones, ones}, b[2 * step], b[2 * step + 1]);
    }
    const auto scales = Decoder::load_from_span(weights, t % kBundle, format).scales;
    float2 more = sums;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const float2 scale = Decoder::scale_of_rows(scales, group * kGroupSteps);
      more = {fmaf(own[group].x, scale.x, more.x), fmaf(own[group].y, scale.y, more.y)};
      if constexpr (Decoder::kHasBias) {
        const float2 bias = Decoder::bias_of_rows(scales, format, group * kGroupSteps);
        const float total = totals[group % (kGroups / 2)][group * 2 / kGroups];
        more = {fmaf(total, bias.x, more.x), fmaf(total, bias.y, more.y)};
      }
    }
    sums = t < min(tiles, kBundle) ? more : sums;
  }

  __device__ void copy_weights(int bundle) const {
    ring_.fill(bundle, source_ + bundle * Decoder::bytes_of(kBundle, weights_.format),
               tiles_ - bundle * kBundle);
  }

  // Which eight inputs of a bundle this lane copies. They then lie as load_matrices reads them.
  __device__ static int copied_vector() {
    return lane_index() % kHalves * 4 + lane_index() / kHalves;
  }

  __device__ void copy_input(int bundle) const {
    if (lane_index() < 4 * kHalves && bundle * kBundle + copied_vector() / 8 < tiles_) {
      copy_async_through_l1(ring_.place(bundle) + lane_index() * 16,
                            input_ + bundle * kBundle * kTileColumns);
    }
  }

  const PackedMatrix& weights_;
  Ring ring_;
  int first_tile_;
  int tiles_;
  const std::uint8_t* source_ = nullptr;
  const Bf16* input_ = nullptr;
};

}  // namespace moerun::gpu::tensor
