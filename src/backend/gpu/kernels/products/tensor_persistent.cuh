// The product of long prompts on Hopper. Each SM keeps one block, which takes items in turn: 16
// strips by a band of up to 128 rows. Four warps copy, and run ahead into the next item while the
// other eight, with two strips each, end this one. Where a matrix ends in eight strips or fewer,
// those make short items, in which each warpgroup takes all the strips and half of the rows.
#pragma once

#include <algorithm>

#include "backend/gpu/kernels/common/sm90.cuh"
#include "backend/gpu/kernels/common/wgmma.cuh"
#include "backend/gpu/kernels/formats/decoders.cuh"
#include "backend/gpu/kernels/products/bands.cuh"

namespace moerun::gpu::persistent {

constexpr int kBandRows = PersistentProduct::kBandRows;
constexpr int kStrips = PersistentProduct::kStrips;
constexpr int kWarpStrips = 2;
constexpr int kMultiplyingWarps = kStrips / kWarpStrips;
constexpr int kGroupWarps = kMultiplyingWarps / 2;
constexpr int kCopyingWarps = PersistentProduct::kWarps - kMultiplyingWarps;
constexpr int kCopyingThreads = kCopyingWarps * kWarpLanes;
// Of a thread. The two kinds of warp share an SM's 64K, and the sums alone take 128.
constexpr int kCopyingRegisters = 56;
constexpr int kMultiplyingRegisters = 224;
constexpr int kRoomForBuffers = 222 << 10;  // Of Hopper's 227 KB; the items and counts follow.
constexpr int kWidthStep = 16;              // Bands are multiplied in widths of this many rows.
static_assert(kCopyingThreads == kBandRows, "each copying thread looks up one row");

// A warpgroup's part of an item.
struct Part {
  Band band;
  int first_row;    // Among the item's rows.
  int first_strip;  // Likewise.
};

struct Item {
  BandRows<kBandRows> rows;
  Part parts[2];
  int first_strip;
};

__device__ inline bool is_short(const Product& job, int first_strip) {
  return job.weights.strips - first_strip <= kStrips / 2;
}

// A place in a ring whose places each have two barriers.
template <int kPlaces>
class RingCursor {
 public:
  struct Barriers {
    std::uint64_t filled[kPlaces];
    std::uint64_t emptied[kPlaces];

    // By the whole block.
    __device__ void start() {
      if (threadIdx.x < kPlaces) {
        start_barrier(shared_address(filled + threadIdx.x), kCopyingThreads);
        start_barrier(shared_address(emptied + threadIdx.x), kMultiplyingWarps);
      }
    }
  };

  __device__ int place() const { return place_; }
  __device__ int place_before() const { return (place_ == 0 ? kPlaces : place_) - 1; }

  __device__ void await_filled(const Barriers& barriers) const {
    wait_for_barrier(shared_address(barriers.filled + place_), parity_);
  }
  __device__ void await_emptied(const Barriers& barriers) const {
    wait_for_barrier(shared_address(barriers.emptied + place_), 1 - parity_);
  }

  // By a multiplying warp, for the place that it has just left.
  __device__ void release_before(const Barriers& barriers) const {
    gather_lanes();
    if (lane_index() == 0) {
      arrive_at(shared_address(barriers.emptied + place_before()));
    }
  }

  __device__ void advance() {
    parity_ ^= place_ + 1 == kPlaces ? 1 : 0;
    place_ = place_ + 1 == kPlaces ? 0 : place_ + 1;
  }

 private:
  int place_ = 0;
  int parity_ = 0;
};

// A block's shared memory. A buffer holds 64 columns of the input and of the weights.
template <class Decoder>
struct Memory {
  static constexpr int kInputBytes = kBandRows * kTileColumns * sizeof(Bf16);
  static constexpr int kStripBytes = Decoder::kHeaderBytes + Decoder::kMaxTileBytes;
  static constexpr int kBuffers =
      std::min(8, kRoomForBuffers / (kInputBytes + kStrips * kStripBytes));
  using BufferCursor = RingCursor<kBuffers>;
  using ItemCursor = RingCursor<2>;

  __device__ static Memory& get() { return *dynamic_shared<Memory, kSwizzleBytes>(); }

  std::uint8_t inputs[kBuffers][kInputBytes];
  std::uint8_t weights[kBuffers][kStrips][kStripBytes];  // Each tile after its header.
  Item items[2];
  typename BufferCursor::Barriers buffer_barriers;
  typename ItemCursor::Barriers item_barriers;
  int band_ends[kMaxExperts + kMaxTokenRows];  // For each expert: its bands and all before them.
};

__device__ inline int count_rows(const Product& job, int expert) {
  return job.is_routed() ? job.routing.counts[expert] : job.tokens;
}

// By one warp.
__device__ inline void count_bands(const Product& job, int* band_ends) {
  constexpr int kOfLane = (kMaxExperts + kMaxTokenRows) / kWarpLanes;
  int bands[kOfLane];
  int own = 0;
#pragma unroll
  for (int i = 0; i < kOfLane; ++i) {
    const int expert = lane_index() * kOfLane + i;
    const int rows = expert < job.routing.stack_experts() ? count_rows(job, expert) : 0;
    bands[i] = ceil_div<unsigned>(rows, kBandRows);
    own += bands[i];
  }
  int end = sum_through_lane(own) - own;
#pragma unroll
  for (int i = 0; i < kOfLane; ++i) {
    end += bands[i];
    band_ends[lane_index() * kOfLane + i] = end;
  }
}

// By a warp. An expert's bands are about equal, since a narrow one leaves the tensor cores idle.
__device__ inline Band band_at(const Product& job, const int* band_ends, int index) {
  int expert = 0;
#pragma unroll 1
  for (int first = 0; first == expert; first += kWarpLanes) {
    expert += count_lanes(band_ends[first + lane_index()] <= index);
  }
  const int rows = count_rows(job, expert);
  const int bands = ceil_div<unsigned>(rows, kBandRows);
  const int band_rows = round_up<unsigned>(ceil_div<unsigned>(rows, bands), kWidthStep);
  const int first = (index - (band_ends[expert] - bands)) * band_rows;
  return {expert, first, min(band_rows, rows - first)};
}

// Eight lanes copy a row of the input, or a strip's tile.
template <class Decoder>
class CopyingWarp {
  using Shared = Memory<Decoder>;
  static constexpr int kPassRows = kCopyingThreads / 8;
  static constexpr int kPasses = kBandRows / kPassRows;

 public:
  __device__ explicit CopyingWarp(const PersistentProduct& job) : job_(job) {}

  __device__ void copy_item(int index, int bands) {
    Shared& shared = Shared::get();
    const PackedMatrix& weights = job_.weights;

    // Short items come last, to even out the blocks' ends, and start with the rows still in L2.
    const int groups = job_.strip_groups - is_short(job_, (job_.strip_groups - 1) * kStrips);
    const int late = index - bands * groups;
    const Band band = band_at(job_, shared.band_ends, late < 0 ? index / groups : bands - 1 - late);
    const int first_strip = (late < 0 ? index % groups : groups) * kStrips;

    // Lane 4p + i looks up the i-th row that this warp copies in pass p.
    const int place = lane_index() / 4 * kPassRows + own_line() / 4 * 4 + lane_index() % 4;
    const int row = result_row(job_, band, min(place, band.count - 1));
    item_cursor_.await_emptied(shared.item_barriers);
    Item& item = shared.items[item_cursor_.place()];
    item.rows.results[place] = row;
    item.rows.scales[place] = Decoder::kFactor * routed_input_scale(job_, row);
    if (place < 2) {
      const int first_row = place * kBandRows / 2;
      const Band half{band.expert, band.first + first_row,
                      min(band.count - first_row, kBandRows / 2)};
      item.parts[place] = late < 0 ? Part{band, 0, place * kStrips / 2} : Part{half, first_row, 0};
      item.first_strip = first_strip;
    }
    arrive_at(shared_address(shared.item_barriers.filled + item_cursor_.place()));
    item_cursor_.advance();

    const unsigned first_vector = input_row_of(job_, row) * weights.strip_tiles * 8;
    unsigned vectors[kPasses];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      vectors[pass] = from_lane(first_vector, 4 * pass + lane_index() / 8) + own_vector();
    }
    const std::uint8_t* strip =
        weights.strip_at(band.expert, min(first_strip + own_line(), weights.strips - 1));
#pragma unroll 1
    for (int tile = 0; tile < weights.strip_tiles; ++tile) {
      buffer_cursor_.await_emptied(shared.buffer_barriers);
      copy_weights(strip, tile);
      copy_inputs(vectors, tile, band.count);
      arrive_after_copies(shared_address(shared.buffer_barriers.filled + buffer_cursor_.place()));
      buffer_cursor_.advance();
    }
  }

 private:
  __device__ static int own_line() { return threadIdx.x % kCopyingThreads / 8; }
  __device__ static int own_vector() { return threadIdx.x % 8; }

  __device__ void copy_weights(const std::uint8_t* strip, int tile) const {
    const TileFormat& format = job_.weights.format;
    const int own = own_vector() * 16;
    const std::uint32_t to =
        shared_address(Shared::get().weights[buffer_cursor_.place()][own_line()]) + own;
    if (own < Decoder::kHeaderBytes) {
      copy_async(to, strip + Decoder::span_offset(tile, format) + own);
    }
    const std::uint8_t* from = strip + Decoder::tile_offset(tile, format) + own;
#pragma unroll
    for (int at = 0; at < Decoder::kMaxTileBytes; at += 8 * 16) {
      if (at + own < Decoder::tile_bytes(format)) {
        copy_async(to + Decoder::kHeaderBytes + at, from + at);
      }
    }
  }

  // Rows past the band's end are not copied. Their sums are rubbish, and are never stored.
  __device__ void copy_inputs(const unsigned (&vectors)[kPasses], int tile, int rows) const {
    const std::uint32_t to = shared_address(Shared::get().inputs[buffer_cursor_.place()]) +
                             swizzled_offset(own_line(), own_vector());
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_vector_if(pass * kPassRows < rows - own_line(),
                     to + swizzled_offset(pass * kPassRows, 0), job_.input + tile * kTileColumns,
                     vectors[pass]);
    }
  }

  const PersistentProduct& job_;
  typename Shared::BufferCursor buffer_cursor_;
  typename Shared::ItemCursor item_cursor_;
};

template <class Decoder>
class MultiplyingWarp {
  using Shared = Memory<Decoder>;

 public:
  __device__ MultiplyingWarp(const PersistentProduct& job, int warp) : job_(job), warp_(warp) {}

  __device__ void take_item() {
    Shared& shared = Shared::get();
    item_cursor_.await_filled(shared.item_barriers);
    const Item& item = shared.items[item_cursor_.place()];
    float sums[kWarpStrips][kBandRows / 2];
    const Part& part = item.parts[warp_ / kGroupWarps];
    input_offset_ = from_lane(swizzled_offset(part.first_row, 0), 0);
    own_strip_ = from_lane(part.first_strip, 0) + warp_ % kGroupWarps * kWarpStrips;
    const int rows = from_lane(part.band.count, 0);
    const int strip = item.first_strip + own_strip_;
    RowConstants constants[] = {{job_.weights, part.band.expert, strip},
                                {job_.weights, part.band.expert, strip + 1}};
    if (rows > 112) {
      multiply<128>(sums);
    } else if (rows > 96) {
      multiply<112>(sums);
    } else if (rows > 80) {
      multiply<96>(sums);
    } else if (rows > 64) {
      multiply<80>(sums);
    } else if (rows > 32) {
      multiply<64>(sums);
    } else {
      multiply<32>(sums);
    }
    finish_strips(job_, part.band, item.rows.from(part.first_row), strip, sums, constants);
    item_cursor_.advance();
    item_cursor_.release_before(shared.item_barriers);
  }

 private:
  using Shares = typename Decoder::Share[kWarpStrips];
  using Half = std::uint32_t[2 * kWarpStrips][4];  // The A operands of two steps of each strip.

  // The tensor cores run half a tile while the next half is unpacked. No product is in flight as
  // the loop turns, or ptxas would reserve its operands' registers for the whole kernel.
  template <int kWidth>
  __device__ void multiply(float (&all_sums)[kWarpStrips][kBandRows / 2]) {
    Shared& shared = Shared::get();
    float sums[kWarpStrips][kWidth / 2] = {};
    Shares shares;
    Half halves[2];
    load(shares);
    unpack(shares, 0, halves[0]);
#pragma unroll 1
    for (int left = job_.weights.strip_tiles; left > 0; --left) {
      const std::uint64_t input =
          swizzled_operand(shared_address(shared.inputs[buffer_cursor_.place()]) + input_offset_);
      pin(sums[0]);
      pin(sums[1]);
      start<kWidth>(halves[0], input, sums);
      unpack(shares, 2, halves[1]);
      start<kWidth>(halves[1], input + 4, sums);
      buffer_cursor_.advance();
      if (left > 1) {
        load(shares);
        wgmma_wait<1>();
        unpack(shares, 0, halves[0]);
      }
      wgmma_wait<0>();
      buffer_cursor_.release_before(shared.buffer_barriers);
    }
    pin(sums[0]);
    pin(sums[1]);
    widen_sums(sums, all_sums);
  }

  __device__ void load(Shares& shares) const {
    Shared& shared = Shared::get();
    buffer_cursor_.await_filled(shared.buffer_barriers);
    publish_shared();
#pragma unroll
    for (int s = 0; s < kWarpStrips; ++s) {
      shares[s] = Decoder::load_from_span(shared.weights[buffer_cursor_.place()][own_strip_ + s], 0,
                                          job_.weights.format);
    }
  }

  __device__ void unpack(const Shares& shares, int first_step, Half& half) const {
#pragma unroll
    for (int i = 0; i < 2 * kWarpStrips; ++i) {
      Decoder::unpack(shares[i % kWarpStrips], job_.weights.format, first_step + i / kWarpStrips,
                      half[i]);
      pin(half[i]);
    }
  }

  // A step's input is two vectors on from the one before.
  template <int kWidth>
  __device__ static void start(const Half& half, std::uint64_t input,
                               float (&sums)[kWarpStrips][kWidth / 2]) {
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < 2 * kWarpStrips; ++i) {
      wgmma<kWidth>(sums[i % kWarpStrips], half[i], input + 2 * (i / kWarpStrips));
    }
    wgmma_commit();
  }

  const PersistentProduct& job_;
  int warp_;
  int own_strip_ = 0;     // The first of the warp, within the item.
  int input_offset_ = 0;  // In bytes, of its first row.
  typename Shared::BufferCursor buffer_cursor_;
  typename Shared::ItemCursor item_cursor_;
};

template <class Decoder>
__global__ __launch_bounds__(PersistentProduct::kWarps* kWarpLanes, 1) void persistent_kernel(
    const __grid_constant__ PersistentProduct job) {
  if constexpr (kCompilesWgmma) {
    auto& shared = Memory<Decoder>::get();
    const int warp = warp_index();
    shared.buffer_barriers.start();
    shared.item_barriers.start();
    wait_then_start_next();
    if (warp == 0) {
      count_bands(job, shared.band_ends);
    }
    __syncthreads();
    const int bands = from_lane(shared.band_ends[job.routing.stack_experts() - 1], 0);
    const int items = bands * job.strip_groups;

    if (warp >= kMultiplyingWarps) {
      give_up_registers<kCopyingRegisters>();
      CopyingWarp<Decoder> own(job);
#pragma unroll 1
      for (int item = blockIdx.x; item < items; item += gridDim.x) {
        own.copy_item(item, bands);
      }
      commit_copies();
      wait_for_copies<0>();
    } else {
      take_registers<kMultiplyingRegisters>();
      MultiplyingWarp<Decoder> own(job, warp);
#pragma unroll 1
      for (int item = blockIdx.x; item < items; item += gridDim.x) {
        own.take_item();
      }
    }
  }
}

}  // namespace moerun::gpu::persistent
