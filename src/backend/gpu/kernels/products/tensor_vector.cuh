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
    input_ = computed_now(row + first_tile_ * kTileColumns + lane_index() * 8);
  }

  __device__ void start_weights(int expert, int strip) {
    const std::int64_t tile = weights_.strip_index(expert, strip) * weights_.strip_tiles;
    source_ = weights_.tiles + (tile + first_tile_) * bytes();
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

  // Lane 4g + t holds inputs 8g + 2t and the next, so one load serves a tile: column g of the B
  // operand carries the tile's inputs 8g to 8g + 7, in the half where step g / 2 expects them. Each
  // step has sums of its own, of which columns 2 step and 2 step + 1 are the ones that count.
  __device__ float2 multiply() {
    const bool is_first_half = lane_index() / 4 % 2 == 0;
    float sums[kTileSteps][4] = {};
#pragma unroll 1
    for (int bundle = 0, left = tiles_; left > 0; ++bundle, left -= kBundle) {
      typename Decoder::Share shares[kBundle];
      ring_.read(bundle, left, shares);
      const auto* pairs = in_shared<std::uint32_t>(ring_.place(bundle) + lane_index() * 4);
#pragma unroll
      for (int i = 0; i < kBundle; ++i) {
        const std::uint32_t pair = i == 0 || i < left ? pairs[i * kWarpLanes] : 0;
#pragma unroll
        for (int step = 0; step < kTileSteps; ++step) {
          std::uint32_t a[4];
          Decoder::unpack(shares[i], step, a);
          mma(sums[step], a, is_first_half ? pair : 0, is_first_half ? 0 : pair);
        }
      }
      if (left > kRingBundles * kBundle) {
        __syncwarp();
        copy_input(bundle + kRingBundles);
        copy_weights(bundle + kRingBundles);
      } else {
        commit_copies();
      }
    }
    __syncwarp();
    const bool is_odd = lane_index() % 2 == 1;
    const bool is_upper = lane_index() % 4 >= 2;
    const auto own = [&](int i) {
      const float lower = is_odd ? sums[1][i] + sums[1][i + 1] : sums[0][i] + sums[0][i + 1];
      const float upper = is_odd ? sums[3][i] + sums[3][i + 1] : sums[2][i] + sums[2][i + 1];
      return (is_upper ? upper : lower) * Decoder::kFactor;
    };
    return {own(0), own(2)};
  }

 private:
  __device__ int bytes() const { return Decoder::bytes(weights_.format); }

  __device__ void copy_weights(int bundle) const {
    ring_.fill(bundle, source_ + bundle * kBundle * bytes(), tiles_ - bundle * kBundle);
  }

  __device__ void copy_input(int bundle) const {
    if (lane_index() / 8 < kBundle && bundle * kBundle + lane_index() / 8 < tiles_) {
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
