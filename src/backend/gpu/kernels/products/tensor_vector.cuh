// The vector product on tensor cores. Weights whose address is known are copied into shared memory
// before the kernel waits for its input.
#pragma once

#include "backend/gpu/kernels/products/bundle_sums.cuh"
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
    input_ = computed_now(row + first_tile_ * kTileColumns + Sums::copied_vector() * 8);
  }

  __device__ void start_weights(const std::uint8_t* strip) {
    source_ = strip + Decoder::bytes_of(first_tile_, weights_.format);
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

  __device__ float multiply() {
    Sums sums;
#pragma unroll 1
    for (int bundle = 0, left = tiles_; left > 0; ++bundle, left -= kBundle) {
      const std::uint8_t* weights = ring_.await(bundle);
      sums.add(weights, weights_.format, ring_.place(bundle), left);
      if (left > kRingBundles * kBundle) {
        __syncwarp();
        copy_input(bundle + kRingBundles);
        copy_weights(bundle + kRingBundles);
      } else {
        commit_copies();
      }
    }
    __syncwarp();
    return sums.total();
  }

 private:
  using Sums =
      std::conditional_t<Decoder::kUnpacksCheaply, SumsOfWeights<Decoder>, SumsOfCodes<Decoder>>;

  __device__ void copy_weights(int bundle) const {
    ring_.fill(bundle, source_ + bundle * Decoder::bytes_of(kBundle, weights_.format),
               tiles_ - bundle * kBundle);
  }

  __device__ void copy_input(int bundle) const {
    if (lane_index() < 8 * kBundle && bundle * kBundle + Sums::copied_vector() / 8 < tiles_) {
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
