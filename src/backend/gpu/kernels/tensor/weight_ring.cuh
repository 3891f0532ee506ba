// How one warp streams tiles through shared memory, with no help from the others.
#pragma once

#include "backend/gpu/kernels/decoders.cuh"
#include "backend/gpu/kernels/sm90.cuh"
#include "backend/gpu/kernels/tensor/ptx.cuh"

namespace moerun::gpu {

constexpr int kRingChunks = 4;

using RingBarriers = std::uint64_t[kRingChunks];

// Chunk i of a warp lies in place i % depth, after kLeadBytes that its user may fill. The warp
// fills all places once, and then each again as it has used it. Each fill ends a group of this
// thread's asynchronous copies, and `read` waits for that group too.
template <class Decoder, int kLeadBytes = 0>
class WeightRing {
 public:
  static constexpr int kChunk = kChunkTiles<Decoder>;

  __host__ __device__ static constexpr int place_bytes(const Format& format) {
    return kLeadBytes + kChunk * Decoder::bytes(format);
  }

  // `depth` is 2 or kRingChunks. Bulk copies are better where there are any: copies by lanes queue
  // with the SM's other loads, and so delay the kernel ahead while the next one loads early.
  __device__ WeightRing(const Format& format, bool uses_bulk_copies, int depth, const void* memory,
                        RingBarriers& barriers)
      : format_(format),
        depth_(depth),
        uses_bulk_copies_(uses_bulk_copies),
        memory_(computed_now(shared_address(memory))),
        barriers_(computed_now(shared_address(barriers))) {
    if (uses_bulk_copies_) {
      if (lane_index() < kRingChunks) {
        start_barrier(barriers_ + 8 * lane_index());
      }
      __syncwarp();
    }
  }

  __device__ int depth() const { return depth_; }

  __device__ std::uint32_t place(unsigned chunk) const {
    return memory_ + index_of(chunk) * place_bytes(format_);
  }

  // Takes the first chunk of the `tiles` that are left, if there are any.
  __device__ void fill(int chunk, const std::uint8_t* from, int tiles) const {
    if (tiles > 0) {
      const int bytes = min(tiles, kChunk) * Decoder::bytes(format_);
      const std::uint32_t to = place(chunk) + kLeadBytes;
      if (!uses_bulk_copies_) {
#pragma unroll
        for (int first = 0; first < kChunk * Decoder::kMaxTileBytes; first += kWarpVectorBytes) {
          const int at = first + lane_index() * 16;
          if (at < bytes) {
            copy_async(to + at, from + at);
          }
        }
      } else if (lane_index() == 0) {
        copy_bulk_once(to, from, bytes, barrier(chunk));
      }
    }
    commit_copies();
  }

  // Waits for a chunk and reads it. Past the `tiles` that are left, the last one is repeated.
  __device__ void read(unsigned chunk, int tiles, typename Decoder::Share (&shares)[kChunk]) {
    depth_ == 2 ? wait_for_copies<1>() : wait_for_copies<kRingChunks - 1>();
    if (uses_bulk_copies_) {
      wait_for_barrier(barrier(chunk), parities_ >> index_of(chunk) & 1);
      parities_ ^= 1 << index_of(chunk);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const int offset = kLeadBytes + (i == 0 ? 0 : min(i, tiles - 1)) * Decoder::bytes(format_);
      shares[i] = Decoder::load(in_shared<std::uint8_t>(place(chunk) + offset), format_);
    }
  }

 private:
  __device__ unsigned index_of(unsigned chunk) const { return chunk & (depth_ - 1); }
  __device__ std::uint32_t barrier(unsigned chunk) const { return barriers_ + index_of(chunk) * 8; }

  const Format& format_;
  int depth_;
  bool uses_bulk_copies_;
  std::uint32_t memory_;
  std::uint32_t barriers_;
  unsigned parities_ = 0;
};

}  // namespace moerun::gpu
