// How one warp streams tiles through shared memory, with no help from the others.
#pragma once

#include "backend/gpu/kernels/decoders.cuh"

namespace moerun::gpu {

// A chunk of any format takes at most 24 registers of a lane, and about 2 KB.
template <class Decoder>
constexpr int kChunkTiles = 24 * 4 / sizeof(typename Decoder::Share);

constexpr int kRingChunks = 4;

struct RingShape {
  int places = 0;  // kRingChunks, or all the chunks that a warp has if that is fewer.
  // The copy engine fills the ring. Copies by lanes queue with the SM's other loads, and so delay
  // the kernel ahead while the next one loads early.
  bool uses_bulk_copies = false;
};

using RingBarriers = std::uint64_t[kRingChunks];

// Chunk i of a warp lies in place i % kRingChunks, after kLeadBytes that its user may fill. The warp
// fills all places once, and then each again as it has used it. Each fill ends a group of this
// thread's asynchronous copies, and `read` waits for that group too.
template <class Decoder, int kLeadBytes = 0>
class WeightRing {
 public:
  static constexpr int kChunk = kChunkTiles<Decoder>;

  __host__ __device__ static constexpr int place_bytes(const Format& format) {
    return kLeadBytes + kChunk * Decoder::bytes(format);
  }

  __device__ WeightRing(const Format& format, const RingShape& shape, const void* memory,
                        RingBarriers& barriers)
      : format_(format),
        uses_bulk_copies_(shape.uses_bulk_copies),
        memory_(computed_now(shared_address(memory))),
        barriers_(computed_now(shared_address(barriers))) {
    if (uses_bulk_copies_) {
      if (lane_index() < kRingChunks) {
        start_barrier(barrier(lane_index()));
      }
      __syncwarp();
    }
  }

  __device__ std::uint32_t place(unsigned chunk) const {
    return memory_ + chunk % kRingChunks * place_bytes(format_);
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
        expect_bytes(barrier(chunk), bytes);
        copy_bulk(to, from, bytes, barrier(chunk), Eviction::first);
      }
    }
    commit_copies();
  }

  // Waits for a chunk and reads it. Past the `tiles` that are left, the last one is repeated.
  __device__ void read(unsigned chunk, int tiles, typename Decoder::Share (&shares)[kChunk]) {
    wait_for_copies<kRingChunks - 1>();
    if (uses_bulk_copies_) {
      wait_for_barrier(barrier(chunk), parities_ >> chunk % kRingChunks & 1);
      parities_ ^= 1 << chunk % kRingChunks;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const int offset = kLeadBytes + (i == 0 ? 0 : min(i, tiles - 1)) * Decoder::bytes(format_);
      shares[i] = Decoder::load(in_shared<std::uint8_t>(place(chunk) + offset), format_);
    }
  }

 private:
  __device__ std::uint32_t barrier(unsigned chunk) const { return barriers_ + chunk % kRingChunks * 8; }

  const Format& format_;
  bool uses_bulk_copies_;
  std::uint32_t memory_;
  std::uint32_t barriers_;
  unsigned parities_ = 0;
};

}  // namespace moerun::gpu
