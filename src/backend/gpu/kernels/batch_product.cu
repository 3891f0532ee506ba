// The product for a few rows an expert, as when many sequences decode together. It is bound by
// memory, so each warp streams its own tiles as in decode, and the tensor cores' columns carry the
// rows. A block holds its rows of the input in shared memory, a panel of columns at a time.
#include "backend/gpu/kernels/row_tiles.cuh"
#include "backend/gpu/kernels/weight_ring.cuh"

namespace moerun::gpu {
namespace {

constexpr int kTileRows = 32;
constexpr int kMaxWarps = 8;
constexpr int kRowPadding = 16;  // Bytes, so that eight rows of the panel fall in different banks.

constexpr int kTileBytes = kTileColumns * sizeof(Bf16);  // Of a row of the input.

struct BlockRows : TileRows<kTileRows> {
  int inputs[kTileRows];
  std::uint64_t panel_barrier;
};

struct BatchProduct : Product {
  int slices = 1;  // Warps that share a strip. A power of two; they take its chunks in turn.
  RingShape ring;
  int panel_bytes = 0;
  unsigned long long* stamps = nullptr;  // TUNING
};

// One warp's part of a block's work.
template <class Decoder>
class BatchWarp {
  using Ring = WeightRing<Decoder>;
  static constexpr int kChunk = Ring::kChunk;

 public:
  // `shared` holds the panel, and then the rings.
  __device__ BatchWarp(const BatchProduct& job, const RowTile& tile, std::uint8_t* shared, RingBarriers& barriers, int warp)
      : job_(job),
        tile_(tile),
        shared_(shared),
        warp_(warp),
        slice_(warp % job.slices),
        strip_((blockIdx.x * blockDim.x / kWarpLanes + warp) / job.slices),
        ring_(job.weights.format, job.ring,
              shared + job.panel_bytes + warp * job.ring.places * Ring::place_bytes(job.weights.format), barriers) {
    const PackedMatrix& weights = job.weights;
    source_ = weights.tiles + weights.strip_index(tile.expert, strip_) * weights.strip_tiles * Decoder::bytes(weights.format);
#pragma unroll 1
    for (int chunk = 0; chunk < kRingChunks; ++chunk) {
      copy_weights(chunk);
    }
  }

  template <int kOctets>
  __device__ void run(BlockRows& rows) {
    const int strip_tiles = job_.weights.strip_tiles;
    const int round = job_.slices * kChunk;
    const int fitting = (job_.panel_bytes / tile_.count - kRowPadding) / kTileBytes;
    const int panel_tiles = fitting >= strip_tiles ? strip_tiles : fitting / round * round;
    const int row_bytes = panel_tiles * kTileBytes + kRowPadding;
    const StripEnding<kTileRows> ending(job_, tile_, rows, min(strip_, job_.weights.strips - 1));
    // Even and odd steps have sums of their own where that shortens the only chain of products.
    constexpr int kChains = kOctets == 1 ? 2 : 1;
    float sums[kOctets * kChains][4] = {};
    std::uint32_t lane_rows[kOctets];
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      const int row = min(8 * octet + lane_index() % 8, tile_.count - 1);
      lane_rows[octet] = computed_now(shared_address(shared_) + row * row_bytes + lane_index() / 8 * 16);
    }
    wait_then_start_next();
    stamp(job_.stamps, 1);  // TUNING
    int chunk = 0;
    int parity = 0;
#pragma unroll 1
    for (int panel = 0; panel < strip_tiles; panel += panel_tiles) {
      const int tiles = min(panel_tiles, strip_tiles - panel);
      copy_panel(rows, panel, tiles, row_bytes);
      if (panel == 0) {
        find_scales(rows);
      }
      if (job_.ring.uses_bulk_copies) {
        wait_for_barrier(shared_address(&rows.panel_barrier), parity);
        parity ^= 1;
      } else {
        wait_for_copies<0>();
      }
      __syncthreads();
      if (panel == 0) stamp(job_.stamps, 2);  // TUNING
#pragma unroll 1
      for (int first = slice_ * kChunk; first < tiles && has_strip(); first += round) {
        typename Decoder::Share shares[kChunk];
        ring_.read(chunk, tiles - first, shares);
#pragma unroll
        for (int i = 0; i < kChunk; ++i) {
          const bool is_inside = i == 0 || first + i < tiles;
          multiply<kOctets, kChains>(shares[i], is_inside, lane_rows, (first + i) * kTileBytes, sums);
        }
        __syncwarp();
        copy_weights(chunk++ + kRingChunks);
      }
      if (panel + tiles < strip_tiles || job_.slices > 1) {
        __syncthreads();
      }
    }
    if constexpr (kChains == 2) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[0][i] += sums[1][i];
      }
    }
    finish<kOctets>(ending, sums);
  }

 private:
  __device__ bool has_strip() const { return strip_ < job_.weights.strips; }

  __device__ void copy_weights(int chunk) const {
    const int first = (chunk * job_.slices + slice_) * kChunk;
    ring_.fill(chunk, source_ + first * Decoder::bytes(job_.weights.format), has_strip() ? job_.weights.strip_tiles - first : 0);
  }

  __device__ void copy_panel(const BlockRows& rows, int first_tile, int tiles, int row_bytes) const {
    const auto source_of = [&](int row) {
      return job_.input + static_cast<std::int64_t>(rows.inputs[row]) * job_.weights.columns() + first_tile * kTileColumns;
    };
    const std::uint32_t panel = shared_address(shared_);
    const std::uint32_t barrier = shared_address(&rows.panel_barrier);
    if (!job_.ring.uses_bulk_copies) {
#pragma unroll 1
      for (int row = 0; row < tile_.count; ++row) {
        const Bf16* from = source_of(row);
#pragma unroll 1
        for (int vector = threadIdx.x; vector < tiles * 8; vector += blockDim.x) {
          copy_async(panel + row * row_bytes + vector * 16, from + vector * 8);
        }
      }
      commit_copies();
    } else if (lane_index() == 0) {
      if (warp_ == 0) {
        expect_bytes(barrier, tile_.count * tiles * kTileBytes);
      }
#pragma unroll 1
      for (int row = warp_; row < tile_.count; row += blockDim.x / kWarpLanes) {
        copy_bulk(panel + row * row_bytes, source_of(row), tiles * kTileBytes, barrier, Eviction::normal);
      }
    }
    __syncwarp();
  }

  // Eight lanes sum the squares of a row.
  __device__ void find_scales(BlockRows& rows) const {
    const PendingFactor& factor = job_.factor;
#pragma unroll 1
    for (int first = 4 * warp_; first < tile_.count; first += blockDim.x / 8) {
      const int place = min(first + lane_index() / 8, tile_.count - 1);
      float scale = Decoder::kFactor * routed_input_scale(job_, rows.results[place]);
      if (factor.squares != nullptr) {
        const auto* fours = reinterpret_cast<const float4*>(factor.squares + rows.inputs[place] * factor.count);
        float squares = 0;
#pragma unroll 6
        for (int i = lane_index() % 8; i < factor.count / 4; i += 8) {
          squares += (fours[i].x + fours[i].y) + (fours[i].z + fours[i].w);
        }
        scale *= rsqrtf(__fdividef(sum_lanes<1, 8>(squares), factor.width) + factor.epsilon);
      }
      if (lane_index() % 8 == 0) {
        rows.scales[first + lane_index() / 8] = scale;
      }
    }
  }

  template <int kOctets, int kChains>
  __device__ static void multiply(const typename Decoder::Share& share, bool is_inside, const std::uint32_t (&lane_rows)[kOctets], int offset,
                                  float (&sums)[kOctets * kChains][4]) {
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
        mma(sums[octet + kChains - 1], a[1], b[2], b[3]);
      }
    }
  }

  // Slices add their sums through shared memory, and share the octets among them.
  template <int kOctets>
  __device__ void finish(const StripEnding<kTileRows>& ending, const float (*sums)[4]) const {
    auto* all = reinterpret_cast<float4(*)[kOctets][kWarpLanes]>(shared_);
    if (job_.slices > 1) {
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        all[warp_][octet][lane_index()] = {sums[octet][0], sums[octet][1], sums[octet][2], sums[octet][3]};
      }
      __syncthreads();
    }
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      if (!has_strip() || 8 * octet >= tile_.count || (octet & (job_.slices - 1)) != slice_) {
        continue;
      }
      float total[4] = {sums[octet][0], sums[octet][1], sums[octet][2], sums[octet][3]};
#pragma unroll 4
      for (int other = 0; other < job_.slices && job_.slices > 1; ++other) {
        const float4 part = all[warp_ - slice_ + other][octet][lane_index()];
        total[0] = other == 0 ? part.x : total[0] + part.x;
        total[1] = other == 0 ? part.y : total[1] + part.y;
        total[2] = other == 0 ? part.z : total[2] + part.z;
        total[3] = other == 0 ? part.w : total[3] + part.w;
      }
      if (job_.ending == Ending::store) {
        ending.store(8 * octet, total);
      } else if (job_.ending == Ending::gated) {
        ending.gate(8 * octet, total);
      } else {
        ending.add_to_stream(8 * octet, total);
      }
    }
  }

  const BatchProduct& job_;
  RowTile tile_;
  std::uint8_t* shared_;
  int warp_;
  int slice_;
  int strip_;
  Ring ring_;
  const std::uint8_t* source_ = nullptr;
};

template <class Decoder>
__global__ __launch_bounds__(kMaxWarps* kWarpLanes, 3) void batch_kernel(const __grid_constant__ BatchProduct job) {
  extern __shared__ uint4 shared_bytes[];
  __shared__ RingBarriers barriers[kMaxWarps];
  __shared__ BlockRows rows;
  const int warp = warp_index();
  stamp(job.stamps, 0);  // TUNING
  // Gate and up follow the routing at once. Down can read it early, because they wait first.
  if (job.routing.scores != nullptr && job.ending == Ending::gated) {
    wait_then_start_next();
  }
  const RowTile tile = find_row_tile<kTileRows>(job);
  if (tile.count == 0) {
    return;
  }
  BatchWarp<Decoder> own(job, tile, reinterpret_cast<std::uint8_t*>(shared_bytes), barriers[warp], warp);
  if (threadIdx.x < tile.count) {
    const int row = result_row(job, tile, threadIdx.x);
    rows.results[threadIdx.x] = row;
    rows.inputs[threadIdx.x] = input_row_of(job, row);
  }
  if (threadIdx.x == 0 && job.ring.uses_bulk_copies) {
    start_barrier(shared_address(&rows.panel_barrier));
  }
  __syncthreads();
  // Which rows share a tile varies from run to run, so all of an expert's tiles must sum alike.
  if (tile.first == 0 && tile.count <= 8) {
    own.template run<1>(rows);
  } else {
    own.template run<kTileRows / 8>(rows);
  }
  stamp(job.stamps, 3);  // TUNING
}

template <class Decoder>
void launch_with(Queue& queue, const Product& product) {
  constexpr int kChunk = kChunkTiles<Decoder>;
  const PackedMatrix& weights = product.weights;
  const int row_tiles = most_row_tiles(product, kTileRows);
  const int chunks = ceil_div(weights.strip_tiles, kChunk);
  const bool is_routed = product.routing.scores != nullptr;
  const int warps = is_routed ? knob("B_WARPS", 4) : kMaxWarps;

  // A dense product's strips are sliced until most SMs have a block.
  BatchProduct job{product};
  job.stamps = next_stamps(is_routed ? "bE" : "bD");  // TUNING
  const auto blocks = [&] { return ceil_div(weights.strips, warps / job.slices); };
  while (!is_routed && job.slices < std::min(warps, chunks) && blocks() * row_tiles * 100 < queue.multiprocessors() * knob("B_FILL", 70)) {
    job.slices *= 2;
  }
  while (is_routed && job.slices < warps && ceil_div(chunks, job.slices) > knob("B_CHUNKS", 4)) {
    job.slices *= 2;
  }
  job.ring = {std::min(kRingChunks, ceil_div(chunks, job.slices)), queue.has_bulk_copies()};
  const int ring_bytes = warps * job.ring.places * WeightRing<Decoder>::place_bytes(weights.format);

  const int rows = std::min(product.tokens, kTileRows);
  const auto bytes_of = [&](int tiles) { return rows * (tiles * kTileBytes + kRowPadding); };
  const int wanted = is_routed ? knob("B_PANEL", 12) << 10 : std::min(queue.max_shared_bytes() - (2 << 10), knob("B_SHARED", 110) << 10) - ring_bytes;
  const int least = bytes_of(std::min(job.slices * kChunk, weights.strip_tiles));
  job.panel_bytes = std::max(least, std::min(wanted / 16 * 16, bytes_of(weights.strip_tiles)));
  const int sum_bytes = warps * kTileRows * kStripRows * sizeof(float);
  const int shared_bytes = std::max(job.panel_bytes + ring_bytes, job.slices > 1 ? sum_bytes : 0);
  queue.launch(batch_kernel<Decoder>, {dim3(blocks(), row_tiles), warps * kWarpLanes, shared_bytes}, job);
}

}  // namespace

void launch_batch_product(Queue& queue, const Product& product) {
  with_decoder(product.weights.format, [&]<class Decoder>(Decoder) { launch_with<Decoder>(queue, product); });
}

}  // namespace moerun::gpu
