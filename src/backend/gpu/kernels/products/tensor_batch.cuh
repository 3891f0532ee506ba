// The product for a few rows an expert, as when many sequences decode together. It is bound by
// memory, so each warp streams its own strips as in decode, and the tensor cores' columns carry the
// rows. A block holds its rows of the input in shared memory, a panel of columns at a time.
//
// L2 serves the same input to every SM at only about 2 TB/s, so a dense product does not get more
// blocks by giving each fewer strips. The blocks of a cluster split the columns instead.
#pragma once

#include "backend/gpu/kernels/products/bands.cuh"
#include "backend/gpu/kernels/products/octet_sums.cuh"
#include "backend/gpu/kernels/products/weight_ring.cuh"

namespace moerun::gpu::tensor {

constexpr int kBandRows = BatchProduct::kBandRows;
constexpr int kMaxOctets = kBandRows / 8;
constexpr int kMaxWarps = BatchProduct::kMaxWarps;
constexpr int kRowPadding = BatchProduct::kRowPadding;
constexpr int kOctetBytes = BatchProduct::kOctetBytes;

using BlockRows = BatchRows<kBandRows>;

// One warp's part of a block's work. Blocks are [groups of strips, bands, slices].
template <class Decoder>
class BatchWarp {
  using Ring = WeightRing<Decoder>;
  static constexpr int kBundle = Ring::kBundle;

 public:
  __device__ BatchWarp(const BatchProduct& job, const Band& band, std::uint8_t* shared,
                       RingBarriers& barriers, int warp)
      : job_(job),
        band_(band),
        shared_(shared_address(shared)),
        warp_(warp),
        first_strip_((blockIdx.x * (blockDim.x / kWarpLanes) + warp) * job.warp_strips),
        first_tile_(blockIdx.z * job.slice_tiles),
        tiles_(min(job.slice_tiles, job.weights.strip_tiles - first_tile_)),
        ring_(job.weights.format, job.uses_bulk_copies, job.ring_places <= 2 ? 2 : kRingBundles,
              shared + job.panel_bytes +
                  warp * job.ring_places * Ring::place_bytes(job.weights.format),
              barriers),
        strips_to_copy_(min(job.warp_strips, job.weights.strips - first_strip_)) {
    source_ = job.weights.strip_at(band.expert, first_strip_) +
              Decoder::bytes_of(first_tile_, job.weights.format);
#pragma unroll 1
    for (int bundle = 0; bundle < ring_.depth(); ++bundle) {
      copy_weights(bundle);
    }
  }

  __device__ void run(BlockRows& rows) {
    // How many columns of the band's rows fit, and where each lane reads them.
    const int fitting = (job_.panel_bytes / band_.count - kRowPadding) / kInputTileBytes;
    const int panel_tiles =
        fitting >= job_.slice_tiles ? job_.slice_tiles : fitting / kBundle * kBundle;
    const int row_bytes = panel_tiles * kInputTileBytes + kRowPadding;
    std::uint32_t lane_rows[kMaxOctets];
#pragma unroll
    for (int octet = 0; octet < kMaxOctets; ++octet) {
      const int row = min(8 * octet + lane_index() % 8, band_.count - 1);
      lane_rows[octet] = computed_now(shared_ + row * row_bytes + lane_index() / 8 * 16);
    }
    await_turn(job_);

    const int octets = count_octets();
    int panels = 0;
#pragma unroll 1
    for (int strip = first_strip_; strip < first_strip_ + job_.warp_strips; ++strip) {
      // The strip's sums.
      const bool has_strip = strip < job_.weights.strips;
      float sums[kMaxOctets][4] = {};
#pragma unroll 1
      for (int panel = 0; panel < tiles_; panel += panel_tiles) {
        const int tiles = min(panel_tiles, tiles_ - panel);
        if (panels == 0 || panel_tiles < tiles_) {
          load_panel(rows, panels++, first_tile_ + panel, tiles, row_bytes);
        }
        if (has_strip) {
          multiply_panel(octets, tiles, lane_rows, sums);
        }
      }

      // Their ending.
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[0][i] += octets == 1 ? sums[1][i] : 0;
      }
      if (gridDim.z > 1) {
        add_slices(rows, octets, sums);
      } else if (has_strip) {
        const StripEnding<kBandRows> ending(job_, band_, rows, strip);
#pragma unroll 1
        for (int first = 0; first < band_.count; first += 8) {
          ending.finish(first, sums[0], ending.load_stream(first));
          drop_first(sums);
        }
      }
    }
  }

 private:
  // Which rows share a band varies from run to run, so all of an expert's bands must sum alike.
  __device__ int count_octets() const {
    const int least = band_.first == 0 ? 1 : 2;
    return round_up<unsigned>(max(ceil_div<unsigned>(band_.count, 8), least),
                              Decoder::kIsTuned ? 1 : 2);
  }

  template <int kOctets = Decoder::kIsTuned ? 1 : 2>
  __device__ void multiply_panel(int octets, int tiles, const std::uint32_t* lane_rows,
                                 float (*sums)[4]) {
    if constexpr (kOctets < kMaxOctets) {
      if (octets > kOctets) {
        return multiply_panel<kOctets + (Decoder::kIsTuned ? 1 : 2)>(octets, tiles, lane_rows,
                                                                     sums);
      }
    }
#pragma unroll 1
    for (int first = 0; first < tiles; first += kBundle) {
      multiply_bundle<Decoder, kOctets>(ring_.await(bundle_), job_.weights.format, tiles - first,
                                        lane_rows, first * kInputTileBytes, sums);
      __syncwarp();
      copy_weights(bundle_++);
    }
  }

  // Fills a bundle's place with the next bundle that has not been copied.
  __device__ void copy_weights(int bundle) {
    ring_.fill(bundle, source_ + Decoder::bytes_of(tile_to_copy_, job_.weights.format),
               strips_to_copy_ > 0 ? tiles_ - tile_to_copy_ : 0);
    tile_to_copy_ += kBundle;
    if (tile_to_copy_ >= tiles_) {
      tile_to_copy_ = 0;
      source_ += job_.weights.strip_bytes;
      --strips_to_copy_;
    }
  }

  // By the whole block. `index` counts the calls.
  __device__ void load_panel(BlockRows& rows, int index, int first_tile, int tiles,
                             int row_bytes) const {
    if (index > 0) {
      __syncthreads();
    }
    // All warps share each of a few rows; many go a row to a warp.
    const int warps = blockDim.x / kWarpLanes;
    const bool are_few = band_.count < warps;
    const int stride = are_few ? blockDim.x : kWarpLanes;
#pragma unroll 1
    for (int row = are_few ? 0 : warp_; row < band_.count; row += are_few ? 1 : warps) {
      const Bf16* from = job_.input +
                         static_cast<std::int64_t>(rows.inputs[row]) * job_.weights.columns() +
                         first_tile * kTileColumns;
#pragma unroll 2
      for (int vector = threadIdx.x & (stride - 1); vector < tiles * 8; vector += stride) {
        copy_async(shared_ + row * row_bytes + vector * 16, from + vector * 8);
      }
    }
    commit_copies();
    if (index == 0) {
      rows.find_scales(job_, band_, warp_, Decoder::kFactor);
    }
    wait_for_copies<0>();
    __syncthreads();
  }

  // Each octet of each warp is an item. The blocks of the cluster own the items in turn, and add up
  // what all have sent them in a fixed order.
  __device__ void add_slices(const BlockRows& rows, int octets, const float (*sums)[4]) const {
    const unsigned slices = gridDim.z;
    const int shift = __ffs(slices) - 1;
    const auto place_of = [&](int own_item, int slice) {
      return shared_ + job_.sums_offset + (own_item * slices + slice) * kOctetBytes +
             lane_index() * 16;
    };
    wait_for_cluster();  // All its blocks have started.
#pragma unroll
    for (int octet = 0; octet < kMaxOctets && octet < octets; ++octet) {
      const unsigned item = octet * kMaxWarps + warp_;
      send_to_block(item & (slices - 1), place_of(item >> shift, blockIdx.z), sums[octet]);
    }
    arrive_in_cluster();
#pragma unroll 1
    for (int own_item = warp_; own_item == warp_ || own_item * slices < octets * kMaxWarps;
         own_item += kMaxWarps) {
      const int item = own_item * slices + blockIdx.z;
      const int strip = blockIdx.x * kMaxWarps + item % kMaxWarps;
      const int octet = item / kMaxWarps;
      const StripEnding<kBandRows> ending(job_, band_, rows, min(strip, job_.weights.strips - 1));
      const StreamPart part = ending.load_stream(8 * octet);
      if (own_item == warp_) {
        wait_for_cluster();
      }
      if (strip < job_.weights.strips && 8 * octet < band_.count) {
        float4 total = {};
#pragma unroll
        for (int slice = 0; slice < kMaxClusterBlocks; ++slice) {
          total =
              total + (slice < slices ? *in_shared<float4>(place_of(own_item, slice)) : float4{});
        }
        ending.finish(8 * octet, {total.x, total.y, total.z, total.w}, part);
      }
    }
  }

  const BatchProduct& job_;
  Band band_;
  std::uint32_t shared_;
  int warp_;
  int first_strip_;
  int first_tile_;
  int tiles_;
  Ring ring_;
  int strips_to_copy_;
  int tile_to_copy_ = 0;
  int bundle_ = 0;                        // The next to be multiplied.
  const std::uint8_t* source_ = nullptr;  // This slice of the strip that is being copied.
};

template <class Decoder>
__global__ __launch_bounds__(kMaxWarps* kWarpLanes,
                             3) void batch_kernel(const __grid_constant__ BatchProduct job) {
  __shared__ RingBarriers barriers[kMaxWarps];
  __shared__ BlockRows rows;
  const int warp = warp_index();
  if (gridDim.z > 1) {
    join_cluster();
  }
  // Gate and up follow the routing at once. Down can read it early, because they wait first.
  if (job.is_routed() && job.reads_stream) {
    wait_then_start_next();
  }
  const Band band = !job.is_routed() ? dense_band(job, job.band_rows)
                                     : find_band<BatchProduct::kRoutedBandRows>(job);
  if (band.count == 0) {
    return;
  }
  const int row = threadIdx.x < band.count ? result_row(job, band, threadIdx.x) : 0;
  BatchWarp<Decoder> own(job, band, dynamic_shared(), barriers[warp], warp);
  if (threadIdx.x < band.count) {
    rows.results[threadIdx.x] = row;
    rows.inputs[threadIdx.x] = input_row_of(job, row);
  }
  __syncthreads();
  own.run(rows);
  end_turn(job);
}

}  // namespace moerun::gpu::tensor
