// How one warp streams tiles through shared memory, with no help from the others.
#pragma once

#include "backend/gpu/kernels/common/ptx.cuh"
#include "backend/gpu/kernels/common/sm90.cuh"
#include "backend/gpu/kernels/formats/decoders.cuh"
#include "backend/gpu/kernels/products/product.h"

namespace moerun::gpu {

using RingBarriers = std::uint64_t[kRingBundles];

// Bundle i of a warp lies in place i % depth, after kLeadBytes that its user may fill. The warp
// fills all places once, and then each again as it has used it. Each fill ends a group of this
// thread's asynchronous copies, and `await` waits for that group too.
template <class Decoder, int kLeadBytes = 0>
class WeightRing {
 public:
  static constexpr int kBundle = Decoder::kBundleTiles;

  __device__ static int place_bytes(const TileFormat& format) {
    return kLeadBytes + Decoder::bytes_of(kBundle, format);
  }

  // `depth` is 2 or kRingBundles. Bulk copies are better where there are any: copies by lanes queue
  // with the SM's other loads, and so delay the kernel ahead while the next one loads early.
  __device__ WeightRing(const TileFormat& format, bool uses_bulk_copies, int depth,
                        const void* memory, RingBarriers& barriers)
      : format_(format),
        depth_(depth),
        uses_bulk_copies_(uses_bulk_copies),
        memory_(computed_now(shared_address(memory))),
        barriers_(computed_now(shared_address(barriers))) {
    if (uses_bulk_copies_) {
      if (is_elected()) {
        start_barrier<kRingBundles>(barriers_);
      }
      __syncwarp();
    }
  }

  __device__ int depth() const { return depth_; }

  __device__ std::uint32_t place(unsigned bundle) const {
    return memory_ + index_of(bundle) * place_bytes(format_);
  }

  // By all lanes. Takes the first bundle of the `tiles` that are left, if there are any.
  __device__ void fill(int bundle, const std::uint8_t* from, int tiles) const {
    if (tiles > 0) {
      const int bytes = Decoder::bytes_of(min(tiles, kBundle), format_);
      const std::uint32_t to = place(bundle) + kLeadBytes;
      if (!uses_bulk_copies_) {
        copy_async_once<kBundle * Decoder::kMaxTileBytes + Decoder::kHeaderBytes>(to, from, bytes);
      } else if (is_elected()) {
        copy_bulk_once(to, from, bytes, barrier(bundle));
      }
    }
    commit_copies();
  }

  // Waits for a bundle, and returns its weights.
  __device__ const std::uint8_t* await(unsigned bundle) {
    depth_ == 2 ? wait_for_copies<1>() : wait_for_copies<kRingBundles - 1>();
    if (uses_bulk_copies_) {
      wait_for_barrier(barrier(bundle), parities_ >> index_of(bundle) & 1);
      parities_ ^= 1 << index_of(bundle);
    }
    __syncwarp();
    return in_shared<std::uint8_t>(place(bundle) + kLeadBytes);
  }

 private:
  __device__ unsigned index_of(unsigned bundle) const { return bundle & (depth_ - 1); }
  __device__ std::uint32_t barrier(unsigned bundle) const {
    return barriers_ + index_of(bundle) * 8;
  }

  const TileFormat& format_;
  int depth_;
  bool uses_bulk_copies_;
  std::uint32_t memory_;
  std::uint32_t barriers_;
  unsigned parities_ = 0;
};

}  // namespace moerun::gpu
