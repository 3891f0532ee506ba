// The product for many rows, in plain f32. A block holds a band of one expert's rows in shared
// memory, a panel of columns at a time, and each warp unpacks its strips once for all of them.
#include "backend/gpu/kernels/formats/decoders.cuh"
#include "backend/gpu/kernels/products/bands.cuh"

namespace moerun::gpu {
namespace {

constexpr int kBandRows = PlainBatchProduct::kBandRows;
constexpr int kFewRows = 4;  // A band of no more does a quarter of the work.
constexpr int kWarps = PlainBatchProduct::kWarps;
constexpr int kThreads = kWarps * kWarpLanes;
constexpr int kStrips = PlainBatchProduct::kWarpStrips;
constexpr int kPanelTiles = 8;
constexpr int kPanelSteps = kPanelTiles * kTileSteps;

using Rows = BatchRows<kBandRows>;

// The four inputs of a step that lane 4g + t multiplies: [row, step, t].
using Panel = float4[kBandRows][kPanelSteps][4];

// A lane's sums, as StripEnding takes them.
using Octets = float[kStrips * kBandRows / 8][4];

__device__ int first_strip() {
  return (blockIdx.x * kWarps + warp_index()) * kStrips;
}

// Rows past the band's end repeat its last.
template <int kRows>
__device__ void load_panel(const Product& job, const Band& band, const Rows& rows, int first_tile,
                           int tiles, Panel& panel) {
  static_assert(kPanelSteps * 4 == kThreads);
  const int step = threadIdx.x / 4;
  if (step >= tiles * kTileSteps) {
    return;
  }
#pragma unroll 4
  for (int row = 0; row < kRows; ++row) {
    const std::int64_t source = rows.inputs[min(row, band.count - 1)];
    const Bf16* from = job.input + source * job.weights.columns() + first_tile * kTileColumns;
    const auto* pairs = reinterpret_cast<const std::uint32_t*>(from) + 8 * step + threadIdx.x % 4;
    panel[row][step][threadIdx.x % 4] = widen_four(pairs[0], pairs[4]);
  }
}

// A warp's strips, for the first kRows rows of a band. Each row's sum has the same order whatever
// kRows is, which matters because the rows that share a band vary from run to run.
template <class Decoder, int kRows>
class Strips {
  using Shares = typename Decoder::Share[kStrips];

 public:
  __device__ Strips(const Product& job, const Band& band) : job_(job), band_(band) {}

  __device__ void run(const Rows& rows, Panel& panel, Octets& octets) {
    const int tiles = job_.weights.strip_tiles;
    Shares next;
    load(0, next);
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile) {
      if (tile % kPanelTiles == 0) {
        __syncthreads();
        load_panel<kRows>(job_, band_, rows, tile, tiles - tile, panel);
        __syncthreads();
      }
      const Shares shares = {next[0], next[1]};
      load(min(tile + 1, tiles - 1), next);
      multiply(shares, panel, tile % kPanelTiles * kTileSteps);
    }
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      add_lanes(sums_[s], octets + s * kBandRows / 8);
    }
  }

 private:
  __device__ void load(int tile, Shares& shares) const {
    const PackedMatrix& weights = job_.weights;
#pragma unroll
    for (int s = 0; s < kStrips; ++s) {
      const int strip = min(first_strip() + s, weights.strips - 1);
      shares[s] = Decoder::load_from(weights.strip_at(band_.expert, strip), tile, weights.format);
    }
  }

  __device__ void multiply(const Shares& shares, const Panel& panel, int first_step) {
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      float4 weights[kStrips][2];
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        weights[i / 2][i % 2] = Decoder::widen(shares[i / 2], job_.weights.format, step, i % 2);
      }
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float4 input = panel[row][first_step + step][lane_index() % 4];
#pragma unroll
        for (int i = 0; i < 2 * kStrips; ++i) {
          float& sum = sums_[i / 2][row][i % 2];
          sum = add_products(sum, weights[i / 2][i % 2], input);
        }
      }
    }
  }

  // Adds up the four lanes of each row of weights, into the layout that StripEnding takes.
  __device__ static void add_lanes(const float (&sums)[kRows][2], float (*octets)[4]) {
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const int row = i / 2;
      const float total = sum_lanes<1, 4>(sums[row][i % 2]);
      float& own = octets[row / 8][i % 2 * 2 + row % 2];
      own = row % 8 / 2 == lane_index() % 4 ? total : own;
    }
  }

  const Product& job_;
  Band band_;
  float sums_[kStrips][kRows][2] = {};
};

// Blocks are [groups of strips, bands].
template <class Decoder>
__global__ __launch_bounds__(kThreads) void batch_kernel(const __grid_constant__ Product job) {
  __shared__ Rows rows;
  __shared__ Panel panel;
  const Band band = find_band<kBandRows>(job);
  if (band.count == 0) {
    return;
  }
  if (threadIdx.x < band.count) {
    rows.results[threadIdx.x] = result_row(job, band, threadIdx.x);
    rows.inputs[threadIdx.x] = input_row_of(job, rows.results[threadIdx.x]);
  }
  __syncthreads();
  rows.find_scales(job, band, warp_index(), Decoder::kFactor);
  Octets octets = {};
  if (Decoder::kIsTuned && band.count <= kFewRows) {
    Strips<Decoder, kFewRows>(job, band).run(rows, panel, octets);
  } else {
    Strips<Decoder, kBandRows>(job, band).run(rows, panel, octets);
  }
#pragma unroll 1
  for (int row = 0; row < kStrips * kBandRows; row += 8) {
    const int strip = first_strip() + row / kBandRows;
    const int first = row % kBandRows;
    if (strip < job.weights.strips && first < band.count) {
      const StripEnding<kBandRows> ending(job, band, rows, strip);
      ending.finish(first, octets[0], ending.load_stream(first));
    }
    drop_first(octets);
  }
}

}  // namespace

void launch_kernel(Queue& queue, const PlainBatchProduct& job, const LaunchShape& shape) {
  with_decoder(job.weights.format, [&]<class Decoder>(Decoder) {
    enqueue(queue, batch_kernel<Decoder>, shape, Product{job});
  });
}

}  // namespace moerun::gpu
