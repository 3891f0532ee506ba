// The product of decode: a block takes one strip of the weights and one row of the input, and its
// warps split the columns. Weights whose address is known are copied into shared memory before the
// kernel waits for its input.
#include <algorithm>

#include "backend/gpu/kernels/activation.cuh"
#include "backend/gpu/kernels/decoders.cuh"
#include "backend/gpu/kernels/product.h"
#include "backend/gpu/kernels/routing.cuh"

namespace moerun::gpu {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kRingChunks = 4;

// A chunk of any format takes at most 24 registers of a lane, and about 2 KB.
template <class Decoder>
constexpr int kChunkTiles = 24 * 4 / sizeof(typename Decoder::Share);

struct VectorProduct : Product {
  int ranks = 1;  // A token's experts that a block has in flight.
  int slices = 1;       // Warps that share a strip of one expert.
  int slice_tiles = 0;  // Tiles of each.
  int ring_bytes = 0;   // Of each warp.
  bool starts_next_early = false;
  unsigned long long* stamps = nullptr;  // TUNING
};

// One warp's tiles. They and their part of the input pass through the warp's own ring of chunks in
// shared memory. The last chunk is filled up with zeros.
template <class Decoder>
class Slice {
 public:
  __host__ __device__ static constexpr int chunk_bytes(const Format& format) {
    return kInputBytes + kChunk * Decoder::bytes(format);
  }

  __device__ Slice(const VectorProduct& job, int slice, std::uint8_t* ring)
      : weights_(job.weights),
        ring_(ring),
        first_tile_(slice * job.slice_tiles),
        tiles_(min(job.slice_tiles, job.weights.strip_tiles - first_tile_)) {}

  // Each start makes groups of copies. If the input comes last, the caller waits for them all.
  __device__ void start_weights(int expert, int strip) {
    const std::int64_t tile = weights_.strip_index(expert, strip) * weights_.strip_tiles;
    source_ = weights_.tiles + (tile + first_tile_) * bytes() + lane_index() * 16;
#pragma unroll 1
    for (int chunk = 0; chunk < kRingChunks; ++chunk) {
      if (chunk * kChunk < tiles_) {
        copy_weights(chunk, chunk);
      }
      commit_copies();
    }
  }

  __device__ void start_input(const Bf16* row) {
    input_ = row + first_tile_ * kTileColumns + lane_index() * 8;
#pragma unroll
    for (int chunk = 0; chunk < kRingChunks; ++chunk) {
      if (chunk * kChunk < tiles_) {
        copy_input(chunk, chunk);
      }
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
    for (int chunk = 0; chunk * kChunk < tiles_; ++chunk) {
      const int place = chunk & (kRingChunks - 1);
      const std::uint8_t* staged = ring_ + place * chunk_bytes(weights_.format);
      wait_for_copies<kRingChunks - 1>();
      __syncwarp();
      typename Decoder::Share shares[kChunk];
      std::uint32_t pairs[kChunk];
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        shares[i] = Decoder::load(staged + kInputBytes + i * bytes(), weights_.format);
        pairs[i] = reinterpret_cast<const std::uint32_t*>(staged)[i * kWarpLanes + lane_index()];
      }
#pragma unroll
      for (int i = 0; i < kChunk * kTileSteps; ++i) {
        const std::uint32_t pair = pairs[i / kTileSteps];
        std::uint32_t a[4];
        Decoder::unpack(shares[i / kTileSteps], i % kTileSteps, a);
        mma(sums[i % kTileSteps], a, is_first_half ? pair : 0, is_first_half ? 0 : pair);
      }
      __syncwarp();
      if ((chunk + kRingChunks) * kChunk < tiles_) {
        copy_weights(chunk + kRingChunks, place);
        copy_input(chunk + kRingChunks, place);
      }
      commit_copies();
    }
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
  static constexpr int kChunk = kChunkTiles<Decoder>;
  static constexpr int kInputBytes = kChunk * kTileColumns * 2;

  __device__ int bytes() const { return Decoder::bytes(weights_.format); }

  __device__ std::uint32_t lane_address(int place) const {
    return shared_address(ring_) + place * chunk_bytes(weights_.format) + lane_index() * 16;
  }

  __device__ void copy_weights(int chunk, int place) const {
    const int valid_bytes = (tiles_ - chunk * kChunk) * bytes() - lane_index() * 16;
    const std::uint8_t* from = source_ + chunk * kChunk * bytes();
#pragma unroll
    for (int at = 0; at < kChunk * Decoder::kMaxTileBytes; at += kWarpVectorBytes) {
      if (at + lane_index() * 16 < kChunk * bytes()) {
        copy_async_once(lane_address(place) + kInputBytes + at, from + at, at < valid_bytes);
      }
    }
  }

  __device__ void copy_input(int chunk, int place) const {
    if (lane_index() * 16 < kInputBytes) {
      copy_async_through_l1(lane_address(place), input_ + chunk * kChunk * kTileColumns,
                            chunk * kChunk + lane_index() / 8 < tiles_);
    }
  }

  const PackedMatrix& weights_;
  std::uint8_t* ring_;
  int first_tile_;
  int tiles_;
  const std::uint8_t* source_ = nullptr;
  const Bf16* input_ = nullptr;
};

// The warps' sums for the strip's rows, and then their squares.
using WarpSums = float[kMaxWarps][kStripRows + 2];

// This thread's part of the squares of an input row.
__device__ float own_squares(const PendingFactor& factor, int row) {
  float squares = 0;
#pragma unroll 1
  for (int i = threadIdx.x * 4; i < factor.count; i += blockDim.x * 4) {
    const auto four = *reinterpret_cast<const float4*>(factor.squares + row * factor.count + i);
    squares += (four.x + four.y) + (four.z + four.w);
  }
  return factor.squares == nullptr ? 0 : sum_lanes(squares);
}

__device__ void share_sums(WarpSums& all, int warp, float2 sums, float squares) {
  sums = {sum_lanes<1, 4>(sums.x), sum_lanes<1, 4>(sums.y)};
  if (lane_index() % 4 == 0) {
    *reinterpret_cast<float2*>(&all[warp][lane_index() / 2]) = sums;
  }
  if (lane_index() == 0) {
    all[warp][kStripRows] = squares;
  }
  __syncthreads();
}

// By one warp, whose first lanes get the strip's rows.
__device__ float strip_total(const WarpSums& all, const PendingFactor& factor) {
  float totals[2] = {};
#pragma unroll
  for (int warp = 0; warp < kMaxWarps; ++warp) {
    totals[warp % 2] += warp * kWarpLanes < blockDim.x ? all[warp][min(lane_index(), kStripRows)] : 0;
  }
  const float total = totals[0] + totals[1];
  if (factor.squares == nullptr) {
    return total;
  }
  const float squares = __shfl_sync(kAllLanes, total, kStripRows);
  return total * rsqrtf(__fdividef(squares, factor.width) + factor.epsilon);
}

__device__ void wait_for_turn(const VectorProduct& job) {
  if (job.starts_next_early) {
    start_next_kernel();
  }
  wait_then_start_next();
  stamp(job.stamps, 1);  // TUNING
}

// The store and gated endings.
template <class Decoder>
__global__ __launch_bounds__(kMaxWarps* kWarpLanes, 2) void project_kernel(
    const __grid_constant__ VectorProduct job) {
  extern __shared__ uint4 rings[];
  alignas(8) __shared__ WarpSums warp_sums;
  const int warp = warp_index();
  stamp(job.stamps, 0);  // TUNING
  const int row = blockIdx.x;
  const int strip = blockIdx.y;
  const Routing& routing = job.routing;
  const int token = row / routing.token_rows;
  const int rank = row - token * routing.token_rows;
  int input_row = job.ending == Ending::gated ? token : row;
  if (job.input_rows != nullptr) {
    input_row = job.input_rows[row].index;
  }
  Slice<Decoder> slice(job, warp, reinterpret_cast<std::uint8_t*>(rings) + warp * job.ring_bytes);

  const Bf16* input = job.input + static_cast<std::int64_t>(input_row) * job.weights.columns();
  int expert = routing.scores == nullptr ? 0 : routing.experts + rank - routing.top_k;
  float scale = 1;
  const bool is_routed = routing.scores != nullptr && rank < routing.top_k;
  if (is_routed) {
    wait_then_start_next();  // In this order, because the next kernel reads the scores early.
  stamp(job.stamps, 1);  // TUNING
    slice.start_input(input);
    if (job.routed.experts == nullptr) {
      const Choice choice = choose_experts(routing, token, rank + 1);
      expert = __shfl_sync(kAllLanes, choice.expert, rank);
      scale = __shfl_sync(kAllLanes, input_scale(routing, choice), rank);
    } else {
      expert = job.routed.experts[row];
      scale = job.routed.input_scales == nullptr || job.ending != Ending::gated ? 1 : job.routed.input_scales[row];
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
    slice.start_input(input);
  }
  const float squares = own_squares(job.factor, input_row);
  if (!is_routed) {
    wait_for_copies<0>();
  }
  if (is_routed) wait_for_copies<3>();  // TUNING
  stamp(job.stamps, 2);  // TUNING
  share_sums(warp_sums, warp, slice.multiply(), squares);
  if (warp != 0) {
    return;
  }

  const float value = strip_total(warp_sums, job.factor) * scale + bias;
  const float up = __shfl_down_sync(kAllLanes, value, 1);
  const int column = strip * kStripRows + own_row;
  stamp(job.stamps, 3);  // TUNING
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

// The residual ending. With a pending factor, it has no bias. A block takes its strip of all the token's experts, so the weighted sum
// needs no atomics.
template <class Decoder>
__global__ __launch_bounds__(kMaxWarps* kWarpLanes, 2) void add_to_stream_kernel(
    const __grid_constant__ VectorProduct job) {
  extern __shared__ uint4 rings[];
  alignas(8) __shared__ WarpSums warp_sums;
  const int warp = warp_index();
  stamp(job.stamps, 0);  // TUNING
  const int token = blockIdx.x;
  const int strip = blockIdx.y;
  const Routing& routing = job.routing;
  Choice choice;
  float weight = 1;
  if (routing.scores != nullptr) {
    choice = choose_rows(routing, token);
    weight = routing_weight(routing, token, choice);
  }

  const int column = strip * kStripRows + lane_index() % kStripRows;
  const int at = token * job.stream.stride + column;
  const int first_rank = warp / job.slices;
  const int part = warp - first_rank * job.slices;
  Slice<Decoder> slice(job, part, reinterpret_cast<std::uint8_t*>(rings) + warp * job.ring_bytes);
  const float gain = job.next_gain[column];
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
    wait_for_turn(job);
    slice.start_input(job.input + (token * routing.token_rows + rank) * job.weights.columns());
    value = job.stream.values[at];
    squares = own_squares(job.factor, token);
    wait_for_copies<0>();
  stamp(job.stamps, 2);  // TUNING
    const float2 sums = slice.multiply();
    weighted.x += own_weight * (sums.x + bias.x);
    weighted.y += own_weight * (sums.y + bias.y);
  }
  share_sums(warp_sums, warp, weighted, squares);
  if (warp != 0) {
    return;
  }

  value += job.scale * strip_total(warp_sums, job.factor);
  if (lane_index() < kStripRows) {
    job.stream.values[at] = value;
    job.stream.normed[at] = round_to_bf16(value * gain);
  }
  stamp(job.stamps, 3);  // TUNING
  squares = sum_lanes<1, kStripRows>(value * value);
  if (lane_index() == 0) {
    job.stream.squares[at / kStripRows] = squares;
  }
}

template <class Decoder>
void launch_with(Queue& queue, const Product& product) {
  const PackedMatrix& weights = product.weights;
  const bool adds = product.ending == Ending::residual;
  const bool routed = product.routing.scores != nullptr;
  const int rows = product.tokens * (adds ? 1 : product.routing.token_rows);
  const int bytes = Slice<Decoder>::chunk_bytes(weights.format);
  constexpr int kChunk = kChunkTiles<Decoder>;
  const int kind = adds ? (routed ? 4 : 1) : product.ending == Ending::gated ? 3 : routed ? 3 : weights.strips <= 32 ? 2 : weights.strips > 1500 ? 5 : 0;  // TUNING
  static const char* kWarpKnobs[] = {"W_QKV", "W_O", "W_R", "W_GU", "W_D", "W_H"};  // TUNING
  static const int kWarpDefaults[] = {8, 8, 16, 4, 8, 4};                           // TUNING
  const int wanted_warps = std::max(knob(kWarpKnobs[kind], kWarpDefaults[kind]), adds ? std::min(kMaxWarps, product.routing.token_rows) : 1);             // TUNING

  VectorProduct job{product};
  job.stamps = next_stamps(kWarpKnobs[kind] + 2);  // TUNING
  job.starts_next_early = kind != 3 && knob("EARLY", 65) >> kind & 1;
  // A block stays within the 99 KB of shared memory that every card has.
  constexpr int kMaxSharedBytes = 96 << 10;
  int ranks = 0;
  for (int warps = wanted_warps; ranks * job.slices * job.ring_bytes == 0 || ranks * job.slices * job.ring_bytes > kMaxSharedBytes; --warps) {
    ranks = adds ? std::min(product.routing.token_rows, warps) : 1;
    job.slice_tiles = round_up(ceil_div(weights.strip_tiles, warps / ranks), kChunk);
    job.slices = ceil_div(weights.strip_tiles, job.slice_tiles);
    job.ring_bytes = std::min(job.slice_tiles / kChunk, kRingChunks) * bytes;
  }
  job.ranks = ranks;
  const int warps = ranks * job.slices;
  const LaunchShape shape{dim3(rows, weights.strips), warps * kWarpLanes, warps * job.ring_bytes};
  queue.launch(adds ? add_to_stream_kernel<Decoder> : project_kernel<Decoder>, shape, job);
}

}  // namespace

void launch_vector_product(Queue& queue, const Product& product) {
  with_decoder(product.weights.format,
               [&]<class Decoder>(Decoder) { launch_with<Decoder>(queue, product); });
}

}  // namespace moerun::gpu
