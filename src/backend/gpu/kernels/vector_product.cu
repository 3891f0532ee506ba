// The product of decode: a block takes one strip of the weights and one row of the input, and its
// warps split the columns. Weights whose address is known are copied into shared memory before the
// kernel waits for its input.
#include <algorithm>

#include "backend/gpu/kernels/activation.cuh"
#include "backend/gpu/kernels/product.h"
#include "backend/gpu/kernels/routing.cuh"
#include "backend/gpu/kernels/weight_ring.cuh"

namespace moerun::gpu {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kMaxSharedBytes = 96 << 10;  // Every card gives a block this much.
constexpr int kRouterStrips = kMaxExperts / kStripRows;

struct VectorProduct : Product {
  int ranks = 1;           // A token's experts that a block has in flight.
  int slices = 1;          // Warps that share a strip of one expert.
  int slices_inverse = 0;  // Times 256 and rounded up, which divides any warp's index exactly.
  int slice_tiles = 0;     // Tiles of each.
  RingShape ring;
  bool starts_next_early = false;  // So that a mixer can load its cache or state meanwhile.
};

// One warp's tiles. Their part of the input passes through the ring with them.
template <class Decoder>
class Slice {
  static constexpr int kChunk = kChunkTiles<Decoder>;
  using Ring = WeightRing<Decoder, kChunk * kTileColumns * sizeof(Bf16)>;

 public:
  __host__ __device__ static constexpr int shared_bytes(const VectorProduct& job) {
    return job.ring.places * Ring::place_bytes(job.weights.format);
  }

  __device__ Slice(const VectorProduct& job, int slice, std::uint8_t* shared,
                   RingBarriers& barriers)
      : weights_(job.weights),
        ring_(job.weights.format, job.ring, kRingChunks, shared, barriers),
        first_tile_(slice * job.slice_tiles),
        tiles_(min(job.slice_tiles, job.weights.strip_tiles - first_tile_)) {}

  __device__ void aim_at(const Bf16* row) {
    input_ = computed_now(row + first_tile_ * kTileColumns + lane_index() * 8);
  }

  // Each start makes groups of copies. If the input comes last, the caller waits for them all.
  __device__ void start_weights(int expert, int strip) {
    const std::int64_t tile = weights_.strip_index(expert, strip) * weights_.strip_tiles;
    source_ = weights_.tiles + (tile + first_tile_) * bytes();
#pragma unroll 1
    for (int chunk = 0; chunk < kRingChunks; ++chunk) {
      copy_weights(chunk);
    }
  }

  __device__ void start_input() const {
#pragma unroll
    for (int chunk = 0; chunk < kRingChunks; ++chunk) {
      copy_input(chunk);
    }
    commit_copies();
  }

  // Returns the sums of the lane's two rows, to be added over its four neighbours.
  //
  // Lane 4g + t holds inputs 8g + 2t and the next, so one load serves a tile: column g of the B
  // operand carries the tile's inputs 8g to 8g + 7, in the half where step g / 2 expects them. Each
  // step has sums of its own, of which columns 2 step and 2 step + 1 are the ones that count.
  __device__ float2 multiply() {
    const bool is_first_half = lane_index() / 4 % 2 == 0;
    float sums[kTileSteps][4] = {};
#pragma unroll 1
    for (int chunk = 0, left = tiles_; left > 0; ++chunk, left -= kChunk) {
      typename Decoder::Share shares[kChunk];
      ring_.read(chunk, left, shares);
      const auto* pairs = in_shared<std::uint32_t>(ring_.place(chunk) + lane_index() * 4);
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        const std::uint32_t pair = i == 0 || i < left ? pairs[i * kWarpLanes] : 0;
#pragma unroll
        for (int step = 0; step < kTileSteps; ++step) {
          std::uint32_t a[4];
          Decoder::unpack(shares[i], step, a);
          mma(sums[step], a, is_first_half ? pair : 0, is_first_half ? 0 : pair);
        }
      }
      if (left > kRingChunks * kChunk) {
        __syncwarp();
        copy_input(chunk + kRingChunks);
        copy_weights(chunk + kRingChunks);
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

  __device__ void copy_weights(int chunk) const {
    ring_.fill(chunk, source_ + chunk * kChunk * bytes(), tiles_ - chunk * kChunk);
  }

  __device__ void copy_input(int chunk) const {
    if (lane_index() / 8 < kChunk && chunk * kChunk + lane_index() / 8 < tiles_) {
      copy_async_through_l1(ring_.place(chunk) + lane_index() * 16,
                            input_ + chunk * kChunk * kTileColumns);
    }
  }

  const PackedMatrix& weights_;
  Ring ring_;
  int first_tile_;
  int tiles_;
  const std::uint8_t* source_ = nullptr;
  const Bf16* input_ = nullptr;
};

// A thread's part of the squares of a pending factor.
class Squares {
 public:
  __device__ Squares(const PendingFactor& factor, int row)
      : from_(computed_now(factor.squares + row * factor.count + 4 * threadIdx.x)),
        left_(factor.count - 4 * static_cast<int>(threadIdx.x)) {}

  __device__ float load() const {
    float sum = 0;
#pragma unroll 1
    for (int i = 0; i < left_; i += 4 * blockDim.x) {
      const float4 four = *reinterpret_cast<const float4*>(from_ + i);
      sum += (four.x + four.y) + (four.z + four.w);
    }
    return sum;
  }

 private:
  const float* from_;
  int left_;
};

// Adds up the warps' sums, in a fixed order.
class StripTotal {
 public:
  // A warp's row holds its sums for the strip's rows, and then its squares.
  using Shared = float[kMaxWarps][kStripRows + 2];

  __device__ StripTotal(Shared& shared, const PendingFactor& factor, int warp)
      : own_(computed_now(shared_address(&shared[warp][lane_index() / 2]))),
        column_(computed_now(shared_address(&shared[0][min(lane_index(), kStripRows)]))),
        factor_(factor) {}

  // By all warps. Returns in warp 0, whose first lanes get the strip's rows.
  __device__ float operator()(int warp, float2 sums, float squares) const {
    sums = {sum_lanes<1, 4>(sums.x), sum_lanes<1, 4>(sums.y)};
    squares = factor_.squares == nullptr ? 0 : sum_lanes(squares);
    if (lane_index() % 4 == 0) {
      *in_shared<float2>(own_) = sums;
    }
    if (lane_index() == 0) {
      in_shared<float>(own_)[kStripRows] = squares;
    }
    __syncthreads();
    if (warp != 0) {
      return 0;
    }
    float totals[4] = {};
#pragma unroll
    for (int i = 0; i < kMaxWarps; ++i) {
      totals[i % 4] +=
          i * kWarpLanes < blockDim.x ? in_shared<float>(column_)[i * (kStripRows + 2)] : 0;
    }
    const float total = (totals[0] + totals[1]) + (totals[2] + totals[3]);
    if (factor_.squares == nullptr) {
      return total;
    }
    return total * rsqrtf(__fdividef(__shfl_sync(kAllLanes, total, kStripRows), factor_.width) +
                          factor_.epsilon);
  }

 private:
  std::uint32_t own_;
  std::uint32_t column_;
  const PendingFactor& factor_;
};

__device__ void wait_for_turn(const VectorProduct& job) {
  if (job.starts_next_early) {
    start_next_kernel();
  }
  wait_then_start_next();
}

// The store and gated endings.
template <class Decoder>
__global__ __launch_bounds__(kMaxWarps* kWarpLanes,
                             2) void project_kernel(const __grid_constant__ VectorProduct job) {
  extern __shared__ uint4 rings[];
  __shared__ RingBarriers barriers[kMaxWarps];
  alignas(8) __shared__ StripTotal::Shared warp_sums;
  const int warp = warp_index();
  const Routing& routing = job.routing;
  const int rank = blockIdx.x;
  const int token = blockIdx.y;
  const int strip = blockIdx.z;
  const int row = token * routing.token_rows + rank;
  int input_row = job.ending == Ending::gated ? token : row;
  if (job.input_rows != nullptr) {
    input_row = job.input_rows[row].index;
  }
  Slice<Decoder> slice(
      job, warp, reinterpret_cast<std::uint8_t*>(rings) + warp * Slice<Decoder>::shared_bytes(job),
      barriers[warp]);

  slice.aim_at(job.input + static_cast<std::int64_t>(input_row) * job.weights.columns());
  const Squares own_squares(job.factor, input_row);
  const StripTotal add_up(warp_sums, job.factor, warp);
  int expert = routing.scores == nullptr ? 0 : routing.experts + rank - routing.top_k;
  float scale = 1;
  const bool is_routed = routing.scores != nullptr && rank < routing.top_k;
  if (is_routed) {
    wait_then_start_next();  // In this order, because the next kernel reads the scores early.
    slice.start_input();
    if (job.routed.experts == nullptr) {
      const Choice choice = choose_experts(routing, token, rank + 1);
      expert = __shfl_sync(kAllLanes, choice.expert, rank);
      scale = __shfl_sync(kAllLanes, input_scale(routing, choice), rank);
    } else {
      expert = job.routed.experts[row];
      scale = job.routed.input_scales == nullptr || job.ending != Ending::gated
                  ? 1
                  : job.routed.input_scales[row];
    }
  }
  slice.start_weights(expert, strip);
  const int own_row = lane_index() % kStripRows;
  float bias = 0;
  if (job.weights.bias != nullptr) {
    bias = job.weights.bias[job.weights.strip_index(expert, strip) * kStripRows + own_row];
  }
  if (!is_routed) {
    wait_for_turn(job);
    slice.start_input();
  }
  const float squares = own_squares.load();
  if (!is_routed) {
    wait_for_copies<0>();
  }
  const float value = add_up(warp, slice.multiply(), squares) * scale + bias;
  if (warp != 0) {
    return;
  }
  const float up = __shfl_down_sync(kAllLanes, value, 1);
  const int column = strip * kStripRows + own_row;
  if (lane_index() >= kStripRows) {
    return;
  }
  if (job.ending == Ending::store) {
    job.out[static_cast<std::int64_t>(row) * job.out_stride + column] = value * job.scale;
  } else if (own_row % 2 == 0) {
    job.inner[(static_cast<std::int64_t>(row) * job.weights.rows() + column) / 2] =
        round_to_bf16(activate(job.activation, value, up));
  }
}

// The residual ending. With a pending factor, it has no bias. A block takes its strip of all the
// token's experts, so the weighted sum needs no atomics.
template <class Decoder>
__global__ __launch_bounds__(kMaxWarps* kWarpLanes, 2) void add_to_stream_kernel(
    const __grid_constant__ VectorProduct job) {
  extern __shared__ uint4 rings[];
  __shared__ RingBarriers barriers[kMaxWarps];
  alignas(8) __shared__ StripTotal::Shared warp_sums;
  const int warp = warp_index();
  const int token = blockIdx.y;
  const int strip = blockIdx.z;
  const Routing& routing = job.routing;
  Choice choice;
  float weight = 1;
  if (routing.scores != nullptr) {
    choice = choose_rows(routing, token);
    weight = routing_weight(routing, token, choice);
  }

  const int column = strip * kStripRows + lane_index() % kStripRows;
  const int at = token * job.stream.stride + column;
  const int first_rank = warp * job.slices_inverse >> 8;
  const int part = warp - first_rank * job.slices;
  Slice<Decoder> slice(
      job, part, reinterpret_cast<std::uint8_t*>(rings) + warp * Slice<Decoder>::shared_bytes(job),
      barriers[warp]);
  const float gain = job.next_gain[column];
  float* stored = computed_now(job.stream.values + at);
  const Squares own_squares(job.factor, token);
  const StripTotal add_up(warp_sums, job.factor, warp);
  float value = 0;
  float squares = 0;
  float2 weighted = {};
#pragma unroll 1
  for (int rank = first_rank; rank < routing.token_rows; rank += job.ranks) {
    const int expert = __shfl_sync(kAllLanes, choice.expert, rank);
    slice.start_weights(expert, strip);
    float2 bias = {};
    if (job.weights.bias != nullptr && part == 0 && lane_index() % 4 == 0) {
      const float* biases = job.weights.bias + job.weights.strip_index(expert, strip) * kStripRows;
      bias = *reinterpret_cast<const float2*>(biases + lane_index() / 2);
    }
    if (routing.scores != nullptr && strip == 0 && part == 0 && lane_index() == 0) {
      count_row(routing, expert);
    }
    const float own_weight = __shfl_sync(kAllLanes, weight, rank);
    slice.aim_at(job.input + (token * routing.token_rows + rank) * job.weights.columns());
    wait_for_turn(job);
    slice.start_input();
    value = *stored;
    squares = own_squares.load();
    wait_for_copies<0>();
    const float2 sums = slice.multiply();
    weighted.x += own_weight * (sums.x + bias.x);
    weighted.y += own_weight * (sums.y + bias.y);
  }
  value += job.scale * add_up(warp, weighted, squares);
  if (warp != 0) {
    return;
  }
  if (lane_index() < kStripRows) {
    *stored = value;
    job.stream.normed[at] = round_to_bf16(value * gain);
  }
  squares = sum_lanes<1, kStripRows>(value * value);
  if (lane_index() == 0) {
    job.stream.squares[at / kStripRows] = squares;
  }
}

// A phase that memory bounds wants small blocks, so that all are resident at once. One that only
// waits for its input wants each warp to have few tiles. Measured on an H100.
int wanted_warps(const Product& product) {
  constexpr int kMostStripsOfLargeBlocks = 512;
  const bool is_routed = product.routing.scores != nullptr;
  if (product.ending == Ending::residual) {
    return is_routed ? std::clamp(product.routing.token_rows, 8, kMaxWarps) : kMaxWarps;
  }
  if (is_routed || product.ending == Ending::gated ||
      product.weights.strips > kMostStripsOfLargeBlocks) {
    return 4;
  }
  return product.weights.strips > kRouterStrips ? 8 : kMaxWarps;
}

template <class Decoder>
void launch_with(Queue& queue, const Product& product) {
  constexpr int kChunk = kChunkTiles<Decoder>;
  const PackedMatrix& weights = product.weights;
  const bool adds = product.ending == Ending::residual;
  VectorProduct job{product};
  job.starts_next_early = product.ending == Ending::store && product.routing.scores == nullptr &&
                          weights.strips > kRouterStrips;
  const auto shared_bytes = [&] {
    return job.ranks * job.slices * Slice<Decoder>::shared_bytes(job);
  };
  int warps = wanted_warps(product);
  do {
    job.ranks = adds ? std::min(product.routing.token_rows, warps) : 1;
    job.slice_tiles = round_up(ceil_div(weights.strip_tiles, warps / job.ranks), kChunk);
    job.slices = ceil_div(weights.strip_tiles, job.slice_tiles);
    job.ring = {std::min(job.slice_tiles / kChunk, kRingChunks), queue.has_bulk_copies()};
    --warps;
  } while (shared_bytes() > kMaxSharedBytes);
  job.slices_inverse = ceil_div(256, job.slices);
  const LaunchShape shape{
      dim3(adds ? 1 : product.routing.token_rows, product.tokens, weights.strips),
      job.ranks * job.slices * kWarpLanes, shared_bytes()};
  queue.launch(adds ? add_to_stream_kernel<Decoder> : project_kernel<Decoder>, shape, job);
}

}  // namespace

void launch_vector_product(Queue& queue, const Product& product) {
  with_decoder(product.weights.format,
               [&]<class Decoder>(Decoder) { launch_with<Decoder>(queue, product); });
}

}  // namespace moerun::gpu
