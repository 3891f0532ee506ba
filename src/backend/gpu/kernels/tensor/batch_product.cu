// The product for a few rows an expert, as when many sequences decode together. It is bound by
// memory, so each warp streams its own strips as in decode, and the tensor cores' columns carry the
// rows. A block holds its rows of the input in shared memory, a panel of columns at a time.
//
// L2 serves the same input to every SM at only about 2 TB/s, so a dense product does not get more
// blocks by giving each fewer strips. The blocks of a cluster split the columns instead.
#include "backend/gpu/kernels/row_tiles.cuh"
#include "backend/gpu/kernels/tensor/weight_ring.cuh"

namespace moerun::gpu::tensor {
namespace {

constexpr int kTileRows = 32;
// Experts here have few rows, but for a shared one, whose blocks would end long after the others.
constexpr int kRoutedTileRows = 16;
constexpr int kMaxWarps = 8;
constexpr int kTileBytes = kTileColumns * sizeof(Bf16);  // Of a row of the input.
constexpr int kRowPadding = 16;  // Bytes, so that eight rows of the panel fall in different banks.
constexpr int kOctetBytes = kWarpLanes * sizeof(float4);  // A warp's sums for eight rows.

using BlockRows = BatchRows<kTileRows>;

// Shared memory holds the panel, the rings, and the sums that the cluster sends to this block.
struct BatchProduct : Product {
  int tile_rows = 0;    // The most in a tile.
  int warp_strips = 1;  // That a warp takes, one after another.
  int slice_tiles = 0;  // Of a strip, for each block of the cluster.
  int ring_places = 0;  // The ring's depth, or all the chunks that a warp has if that is fewer.
  bool uses_bulk_copies = false;
  int panel_bytes = 0;
  int sums_offset = 0;
};

// One warp's part of a block's work. Blocks are [groups of strips, tiles of rows, slices].
template <class Decoder>
class BatchWarp {
  using Ring = WeightRing<Decoder>;
  static constexpr int kChunk = Ring::kChunk;

 public:
  __device__ BatchWarp(const BatchProduct& job, const RowTile& tile, std::uint8_t* shared,
                       RingBarriers& barriers, int warp)
      : job_(job),
        tile_(tile),
        shared_(shared_address(shared)),
        warp_(warp),
        first_strip_((blockIdx.x * (blockDim.x / kWarpLanes) + warp) * job.warp_strips),
        first_tile_(blockIdx.z * job.slice_tiles),
        tiles_(min(job.slice_tiles, job.weights.strip_tiles - first_tile_)),
        ring_(job.weights.format, job.uses_bulk_copies, job.ring_places <= 2 ? 2 : kRingChunks,
              shared + job.panel_bytes +
                  warp * job.ring_places * Ring::place_bytes(job.weights.format),
              barriers),
        strips_to_copy_(min(job.warp_strips, job.weights.strips - first_strip_)) {
    const PackedMatrix& weights = job.weights;
    const std::int64_t first = weights.strip_index(tile.expert, first_strip_) * weights.strip_tiles;
    source_ = weights.tiles + (first + first_tile_) * Decoder::bytes(weights.format);
#pragma unroll 1
    for (int chunk = 0; chunk < ring_.depth(); ++chunk) {
      copy_weights(chunk);
    }
  }

  template <int kOctets>
  __device__ void run(BlockRows& rows) {
    const int fitting = (job_.panel_bytes / tile_.count - kRowPadding) / kTileBytes;
    const int panel_tiles =
        fitting >= job_.slice_tiles ? job_.slice_tiles : fitting / kChunk * kChunk;
    const int row_bytes = panel_tiles * kTileBytes + kRowPadding;
    std::uint32_t lane_rows[kOctets];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int row = min(8 * octet + lane_index() % 8, tile_.count - 1);
      lane_rows[octet] = computed_now(shared_ + row * row_bytes + lane_index() / 8 * 16);
    }
    wait_then_start_next();

    int chunk = 0;
    int panels = 0;
#pragma unroll 1
    for (int strip = first_strip_; strip < first_strip_ + job_.warp_strips; ++strip) {
      const bool has_strip = strip < job_.weights.strips;
      // Even and odd steps have sums of their own where that shortens the only chain of products.
      float sums[kOctets == 1 ? 2 : kOctets][4] = {};
#pragma unroll 1
      for (int panel = 0; panel < tiles_; panel += panel_tiles) {
        const int tiles = min(panel_tiles, tiles_ - panel);
        if (panels == 0 || panel_tiles < tiles_) {
          load_panel(rows, panels++, first_tile_ + panel, tiles, row_bytes);
        }
#pragma unroll 1
        for (int first = 0; first < tiles && has_strip; first += kChunk) {
          typename Decoder::Share shares[kChunk];
          ring_.read(chunk, tiles - first, shares);
#pragma unroll
          for (int i = 0; i < kChunk; ++i) {
            multiply(shares[i], i == 0 || first + i < tiles, lane_rows, (first + i) * kTileBytes,
                     sums);
          }
          __syncwarp();
          copy_weights(chunk++);
        }
      }
#pragma unroll
      for (int i = 0; i < 4 && kOctets == 1; ++i) {
        sums[0][i] += sums[1][i];
      }
      if (gridDim.z > 1) {
        add_slices<kOctets>(rows, sums);
      } else if (has_strip) {
        const StripEnding<kTileRows> ending(job_, tile_, rows, strip);
#pragma unroll
        for (int octet = 0; octet < kOctets && 8 * octet < tile_.count; ++octet) {
          ending.finish(8 * octet, sums[octet], ending.load_stream(8 * octet));
        }
      }
    }
  }

 private:
  // Fills a chunk's place with the next chunk that has not been copied.
  __device__ void copy_weights(int chunk) {
    const int bytes = Decoder::bytes(job_.weights.format);
    ring_.fill(chunk, source_ + tile_to_copy_ * bytes,
               strips_to_copy_ > 0 ? tiles_ - tile_to_copy_ : 0);
    tile_to_copy_ += kChunk;
    if (tile_to_copy_ >= tiles_) {
      tile_to_copy_ = 0;
      source_ += job_.weights.strip_tiles * bytes;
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
    const bool are_few = tile_.count < warps;
    const int stride = are_few ? blockDim.x : kWarpLanes;
#pragma unroll 1
    for (int row = are_few ? 0 : warp_; row < tile_.count; row += are_few ? 1 : warps) {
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
      rows.find_scales(job_, tile_, warp_, Decoder::kFactor);
    }
    wait_for_copies<0>();
    __syncthreads();
  }

  template <int kOctets, int kSums>
  __device__ static void multiply(const typename Decoder::Share& share, bool is_inside,
                                  const std::uint32_t (&lane_rows)[kOctets], int offset,
                                  float (&sums)[kSums][4]) {
#pragma unroll
    for (int step = 0; step < kTileSteps; step += 2) {
      std::uint32_t a[2][4];
      Decoder::unpack(share, step, a[0]);
      Decoder::unpack(share, step + 1, a[1]);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        std::uint32_t b[4] = {};
        if (is_inside) {
          load_matrices(b, lane_rows[octet] + offset + step * 32);
        }
        mma(sums[octet], a[0], b[0], b[1]);
        mma(sums[octet + kSums - kOctets], a[1], b[2], b[3]);
      }
    }
  }

  // Each octet of each warp is an item. The blocks of the cluster own the items in turn, and add up
  // what all have sent them in a fixed order.
  template <int kOctets>
  __device__ void add_slices(const BlockRows& rows, const float (*sums)[4]) const {
    const unsigned slices = gridDim.z;
    const int shift = __ffs(slices) - 1;
    const auto place_of = [&](int own_item, int slice) {
      return shared_ + job_.sums_offset + (own_item * slices + slice) * kOctetBytes +
             lane_index() * 16;
    };
    wait_for_cluster();  // All its blocks have started.
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const unsigned item = octet * kMaxWarps + warp_;
      send_to_block(item & (slices - 1), place_of(item >> shift, blockIdx.z), sums[octet]);
    }
    arrive_in_cluster();
#pragma unroll 1
    for (int own_item = warp_; own_item == warp_ || own_item * slices < kOctets * kMaxWarps;
         own_item += kMaxWarps) {
      const int item = own_item * slices + blockIdx.z;
      const int strip = blockIdx.x * kMaxWarps + item % kMaxWarps;
      const int octet = item / kMaxWarps;
      const StripEnding<kTileRows> ending(job_, tile_, rows, min(strip, job_.weights.strips - 1));
      const StreamPart part = ending.load_stream(8 * octet);
      if (own_item == warp_) {
        wait_for_cluster();
      }
      if (strip < job_.weights.strips && 8 * octet < tile_.count) {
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
  RowTile tile_;
  std::uint32_t shared_;
  int warp_;
  int first_strip_;
  int first_tile_;
  int tiles_;
  Ring ring_;
  int strips_to_copy_;
  int tile_to_copy_ = 0;
  const std::uint8_t* source_ = nullptr;  // This slice of the strip that is being copied.
};

template <class Decoder>
__global__ __launch_bounds__(kMaxWarps* kWarpLanes,
                             3) void batch_kernel(const __grid_constant__ BatchProduct job) {
  extern __shared__ uint4 shared_bytes[];
  __shared__ RingBarriers barriers[kMaxWarps];
  __shared__ BlockRows rows;
  const int warp = warp_index();
  if (gridDim.z > 1) {
    join_cluster();
  }
  // Gate and up follow the routing at once. Down can read it early, because they wait first.
  if (job.routing.scores != nullptr && job.ending == Ending::gated) {
    wait_then_start_next();
  }
  const RowTile tile = job.routing.scores == nullptr ? dense_row_tile(job, job.tile_rows)
                                                     : find_row_tile<kRoutedTileRows>(job);
  if (tile.count == 0) {
    return;
  }
  const int row = threadIdx.x < tile.count ? result_row(job, tile, threadIdx.x) : 0;
  BatchWarp<Decoder> own(job, tile, reinterpret_cast<std::uint8_t*>(shared_bytes), barriers[warp],
                         warp);
  if (threadIdx.x < tile.count) {
    rows.results[threadIdx.x] = row;
    rows.inputs[threadIdx.x] = input_row_of(job, row);
  }
  __syncthreads();
  // Which rows share a tile varies from run to run, so all of an expert's tiles must sum alike.
  if (tile.first == 0 && tile.count <= 8) {
    own.template run<1>(rows);
  } else if (tile.count <= 16) {
    own.template run<2>(rows);
  } else if (tile.count <= 24) {
    own.template run<3>(rows);
  } else {
    own.template run<kTileRows / 8>(rows);
  }
}

// An expert's blocks are small, so that all of a step's are resident at once and share memory's
// bandwidth evenly. A dense product's hold all their weights before the wait where they can.
struct BlockPlan {
  int warps;
  int ring_places;
  int least_chunks;  // Of a warp, to be worth the search for its rows.
  int shared_bytes;
};
constexpr BlockPlan kRoutedPlan{4, 2, 6, 35 << 10};
constexpr BlockPlan kDensePlan{kMaxWarps, kRingChunks, 1, 110 << 10};

// Halves a dense product's columns until nearly every SM has a block.
int count_slices(const Queue& queue, int strip_tiles, int chunks, int blocks) {
  int slices = 1;
  for (; queue.has_clusters() && slices < kMaxClusterBlocks; slices *= 2) {
    const bool leaves_one_empty =
        ceil_div(strip_tiles, 2 * slices) * (2 * slices - 1) >= strip_tiles;
    if (chunks < 2 * slices || leaves_one_empty ||
        blocks * slices * 10 >= queue.multiprocessors() * 9) {
      break;
    }
  }
  return slices;
}

// The rows of a dense product's tiles, which are equal, since it takes as long as its largest.
// Where several would be nearly full, one more saves each warp an octet. That pays if it brings the
// SMs nearer to two blocks each, short of the last places, which clusters cannot all use.
int dense_tile_rows(const Queue& queue, int rows, int blocks_of_tile) {
  constexpr int kFewerRows = kTileRows - 8;
  const int tiles = ceil_div(rows, kTileRows);
  const int blocks = (tiles + 1) * blocks_of_tile;
  const bool takes_another = tiles > 1 && ceil_div(rows, kFewerRows) == tiles + 1 &&
                             blocks > queue.multiprocessors() &&
                             blocks * 100 <= queue.multiprocessors() * 185;
  return ceil_div(rows, takes_another ? tiles + 1 : tiles);
}

template <class Decoder>
void launch_with(Queue& queue, const Product& product) {
  constexpr int kChunk = kChunkTiles<Decoder>;
  constexpr int kStaticBytes = 2 << 10;
  const PackedMatrix& weights = product.weights;
  const bool is_routed = product.routing.scores != nullptr;
  const BlockPlan& plan = is_routed ? kRoutedPlan : kDensePlan;
  const int chunks = ceil_div(weights.strip_tiles, kChunk);

  BatchProduct job{product};
  job.warp_strips = ceil_div(plan.least_chunks, chunks);
  const int groups = ceil_div(weights.strips, plan.warps * job.warp_strips);
  const int whole_blocks = groups * ceil_div(product.tokens, kTileRows);
  const int slices = is_routed ? 1 : count_slices(queue, weights.strip_tiles, chunks, whole_blocks);
  job.tile_rows =
      is_routed ? kRoutedTileRows : dense_tile_rows(queue, product.tokens, groups * slices);
  job.slice_tiles = ceil_div(weights.strip_tiles, slices);
  job.uses_bulk_copies = queue.has_bulk_copies();

  const int rows = std::min(product.tokens, job.tile_rows);
  const int sum_bytes = slices == 1 ? 0 : kMaxWarps * ceil_div(rows, 8) * kOctetBytes;
  const auto panel_of = [&](int tiles) { return rows * (tiles * kTileBytes + kRowPadding); };
  const int least_panel = panel_of(std::min(kChunk, job.slice_tiles));
  const int budget = std::min(queue.max_shared_bytes() - kStaticBytes, plan.shared_bytes);
  const int places_bytes = plan.warps * WeightRing<Decoder>::place_bytes(weights.format);
  job.ring_places = std::min(plan.ring_places, ceil_div(job.slice_tiles, kChunk) * job.warp_strips);
  // Each further panel stalls the block, which costs more than a shallow ring.
  if (panel_of(job.slice_tiles) + job.ring_places * places_bytes + sum_bytes > budget) {
    job.ring_places = std::min(job.ring_places, 2);
  }
  const int ring_bytes = job.ring_places * places_bytes;
  const int room = budget - ring_bytes - sum_bytes;
  job.panel_bytes = std::clamp(room, least_panel, panel_of(job.slice_tiles));
  job.sums_offset = job.panel_bytes + ring_bytes;
  queue.launch(batch_kernel<Decoder>,
               {dim3(groups, most_row_tiles(product, job.tile_rows), slices),
                plan.warps * kWarpLanes, job.sums_offset + sum_bytes, slices},
               job);
}

}  // namespace

void launch_batch_product(Queue& queue, const Product& product) {
  with_decoder(product.weights.format,
               [&]<class Decoder>(Decoder) { launch_with<Decoder>(queue, product); });
}

}  // namespace moerun::gpu::tensor
