// The product of decode: a block takes one strip of the weights and one row of the input, and its
// warps each take a slice of the columns. A tier supplies the class that multiplies a slice:
//
//   aim_at(row)                   says where the input is
//   start_weights(strip)          and start_input() may begin to load them
//   await_input()                 is called if the input was started last
//   multiply()                    returns the sums of the lane's two rows, which each
//                                 group of four lanes then adds up
//
// If it says kLacksRegisters, start_four(to, from) copies floats to shared memory, as it does
// inputs.
#pragma once

#include "backend/gpu/kernels/memory/copy.cuh"
#include "backend/gpu/kernels/products/product.cuh"
#include "backend/gpu/kernels/routing/routing.cuh"

namespace moerun::gpu {

constexpr int kMaxSlices = VectorProduct::kMaxSlices;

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
  using Shared = float[kMaxSlices][kStripRows + 2];

  __device__ StripTotal(Shared& shared, const PendingFactor& factor, int warp)
      : own_(computed_now(shared_address(&shared[warp][lane_index() / 2]))),
        column_(computed_now(shared_address(&shared[0][min(lane_index(), kStripRows)]))),
        factor_(factor) {}

  // By all warps. Returns in warp 0, whose first lanes get the strip's rows.
  __device__ float operator()(int warp, float2 sums, float squares) const {
    sums = {sum_lanes<1, 4>(sums.x), sum_lanes<1, 4>(sums.y)};
    squares = !factor_.is_pending() ? 0 : sum_lanes(squares);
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
    for (int i = 0; i < kMaxSlices; ++i) {
      totals[i % 4] +=
          i * kWarpLanes < blockDim.x ? in_shared<float>(column_)[i * (kStripRows + 2)] : 0;
    }
    const float total = (totals[0] + totals[1]) + (totals[2] + totals[3]);
    if (!factor_.is_pending()) {
      return total;
    }
    return total *
           rsqrtf(__fdividef(from_lane(total, kStripRows), factor_.width) + factor_.epsilon);
  }

 private:
  SharedAddress own_;
  SharedAddress column_;
  const PendingFactor& factor_;
};

__device__ inline void wait_for_turn(const VectorProduct& job) {
  if (job.starts_next_early) {
    start_next_kernel();
  }
  await_turn(job);
}

// By the whole block: if the expert is still on the host, copies this strip of its first matrix,
// and a share of the others.
__device__ inline void fetch_expert(const Product& job, int expert, int strip) {
  const PackedMatrix& weights = job.weights;
  const bool fetches = job.fetch.sources != nullptr && weights.place_offset == 0;
  const std::uint8_t* from = fetches ? job.fetch.sources[expert] : nullptr;
  if (from == nullptr) {
    return;
  }
  auto* to = const_cast<std::uint8_t*>(weights.places[expert]);
  const int others = weights.strips * weights.strip_bytes;
  const int share = round_up(ceil_div(job.fetch.expert_bytes - others, weights.strips), 128);
#pragma unroll 1
  for (int part = 0; part < 2; ++part) {
    const int first = part == 0 ? strip * weights.strip_bytes : others + strip * share;
    const int bytes = part == 0 ? weights.strip_bytes : min(share, job.fetch.expert_bytes - first);
    copy_together(to + first, from + first, bytes, threadIdx.x, blockDim.x);
  }
  __threadfence();
  publish_to_bulk_copies();
  __syncthreads();
}

// All endings but the residual one.
template <class Slice>
__global__ __launch_bounds__(kMaxSlices* kWarpLanes,
                             2) void project_kernel(const __grid_constant__ VectorProduct job) {
  alignas(8) __shared__ StripTotal::Shared warp_sums;

  // Addresses, which depend on no kernel ahead.
  const int warp = warp_index();
  const Routing& routing = job.routing;
  const int rank = blockIdx.x;
  const int token = blockIdx.y;
  const int strip = blockIdx.z;
  const int row = token * routing.token_rows + rank;
  int input_row = job.reads_stream ? token : row;
  if (job.mode == ProductMode::picked) {
    input_row = job.input_rows[row].index;
  }
  Slice slice(job, warp, warp);
  slice.aim_at(job.input + static_cast<std::int64_t>(input_row) * job.weights.columns());
  const Squares own_squares(job.factor, input_row);
  const StripTotal add_up(warp_sums, job.factor, warp);

  // A routed expert is known only after the wait, so all else about its address comes before.
  int expert = !job.is_routed() ? 0 : routing.experts + rank - routing.top_k;
  float scale = 1;
  const bool is_routed = job.is_routed() && rank < routing.top_k;
  const PackedMatrix& weights = job.weights;
  const std::uint8_t* first_strip = computed_now(
      weights.places != nullptr ? nullptr
                                : weights.tiles + std::int64_t{strip} * weights.strip_bytes);
  const unsigned expert_bytes =
      computed_now(static_cast<unsigned>(weights.strips) * weights.strip_bytes);
  if (is_routed) {
    const float* scores = computed_now(scores_of(routing, token));
    wait_then_start_next();  // In this order, because the next kernel reads the scores early.
    slice.start_input();
    expert = job.mode == ProductMode::fused
                 ? from_lane(choose_experts(routing, scores, rank + 1), rank)
                 : job.routed.experts[row];
  }

  // The loads: the weights first, since any others may have to wait.
  if (first_strip == nullptr && is_routed) {
    fetch_expert(job, expert, strip);
  }
  slice.start_weights(first_strip != nullptr ? first_strip + std::uint64_t{expert_bytes} *
                                                                 static_cast<unsigned>(expert)
                                             : weights.strip_at(expert, strip));
  const int own_row = lane_index() % kStripRows;
  const int stack_row = weights.strip_index(expert, strip) * kStripRows + own_row;
  const float bias = weights.bias == nullptr ? 0 : weights.bias[stack_row];
  if (is_routed && job.scales_inputs()) {
    scale = input_scale(routing, scores_of(routing, token), expert);
  }
  if (weights.row_scales != nullptr) {
    scale *= weights.row_scales[stack_row];
  }
  const std::int64_t at = static_cast<std::int64_t>(row) *
                              (job.ending == Ending::gated ? weights.rows() : job.out_stride) +
                          strip * kStripRows + own_row;
  const bool is_apart = job.last_strip_out != nullptr && strip + 1 == weights.strips;
  const bool stores = job.ending == Ending::store || is_apart;
  void* to = is_apart ? job.last_strip_out + row * kStripRows + own_row : job.out + at;
  if (!stores) {
    to = job.inner + (job.ending == Ending::gated ? at / 2 : at);
  }
  to = computed_now(to);
  if (!is_routed) {
    wait_for_turn(job);
    slice.start_input();
  }
  const float squares = own_squares.load();
  if (!is_routed) {
    slice.await_input();
  }

  // The product, and its ending in the first warp.
  const float value = add_up(warp, slice.multiply(), squares) * scale + bias;
  if (warp != 0) {
    return;
  }
  const float up = from_partner(value, 1);
  if (lane_index() >= kStripRows) {
    return;
  }
  if (stores) {
    *static_cast<float*>(to) = value * job.scale;
  } else if (job.ending == Ending::gated) {
    if (own_row % 2 == 0) {
      *static_cast<Bf16*>(to) = round_to_bf16(activate(job.activation, value, up));
    }
  } else {
    const float gate = job.out == nullptr ? 0 : job.out[static_cast<Bf16*>(to) - job.inner];
    *static_cast<Bf16*>(to) =
        round_to_bf16(job.ending == Ending::rounded ? value : activate_apart(job, gate, value));
  }
  end_turn(job);
}

// A float for each row of the strip, which the ending reads and which is loaded long before. From a
// register that spills it would come back late, behind the next kernel's weights.
template <class Slice>
class RowFloats {
 public:
  using Shared = float[kStripRows];

  __device__ explicit RowFloats(Shared& shared) : shared_(shared) {}

  // `own` is that of the lane's row.
  __device__ void start(const float* own) {
    if constexpr (!Slice::kLacksRegisters) {
      value_ = *own;
    } else if (threadIdx.x < kStripRows && threadIdx.x % 4 == 0) {
      Slice::start_four(shared_ + threadIdx.x, own);
    }
  }

  // After await_input and a barrier.
  __device__ float get() const {
    return Slice::kLacksRegisters ? shared_[lane_index() % kStripRows] : value_;
  }

 private:
  Shared& shared_;
  float value_ = 0;
};

// The residual ending. With a pending factor, it has no bias. A block takes its strip of all the
// token's experts, so the weighted sum needs no atomics.
template <class Slice>
__global__ __launch_bounds__(kMaxSlices* kWarpLanes, 2) void add_to_stream_kernel(
    const __grid_constant__ VectorProduct job) {
  alignas(8) __shared__ StripTotal::Shared warp_sums;
  const int warp = warp_index();
  const int token = blockIdx.y;
  const int strip = blockIdx.z;
  const Routing& routing = job.routing;

  const int column = strip * kStripRows + lane_index() % kStripRows;
  alignas(16) __shared__ typename RowFloats<Slice>::Shared of_rows[2];
  RowFloats<Slice> gains(of_rows[0]);
  RowFloats<Slice> values(of_rows[1]);
  gains.start(job.next_gain + column);

  // The routing. The kernel ahead waited for the scores before it let this one start.
  const int choice = job.is_routed() ? choose_rows(routing, token) : 0;
  float weight = 1;

  // An expert's weights, and what multiplies its sums.
  const int first_rank = warp * job.slices_inverse >> 8;
  const int part = warp - first_rank * job.slices;
  Slice slice(job, part, warp);
  float2 weighted = {};
  float2 factors;
  const auto start_expert = [&](int rank, bool is_first) {
    const int expert = from_lane(choice, rank);
    if (job.fetch.sources != nullptr && job.fetch.sources[expert] != nullptr) {
      wait_for_inputs();  // The kernel ahead is fetching it.
    }
    slice.start_weights(job.weights.strip_at(expert, strip));
    if (is_first && job.is_routed()) {
      weight = routing_weight(routing, token, choice);
    }
    const float own_weight = from_lane(weight, rank);
    const int row_pair = job.weights.strip_index(expert, strip) * 8 + lane_index() / 4;
    if (job.weights.bias != nullptr && part == 0 && lane_index() % 4 == 0) {
      const float2 bias = reinterpret_cast<const float2*>(job.weights.bias)[row_pair];
      weighted = {fmaf(own_weight, bias.x, weighted.x), fmaf(own_weight, bias.y, weighted.y)};
    }
    factors = {own_weight, own_weight};
    if (job.weights.row_scales != nullptr) {
      const float2 scales = reinterpret_cast<const float2*>(job.weights.row_scales)[row_pair];
      factors = {own_weight * scales.x, own_weight * scales.y};
    }
    if (job.is_routed() && strip == 0 && part == 0 && lane_index() == 0) {
      count_row(routing, expert);
    }
    slice.aim_at(job.input + (token * routing.token_rows + rank) * job.weights.columns());
  };

  // The first expert's load before the wait, and the stream after it.
  start_expert(first_rank, /*is_first=*/true);
  const int at = token * job.stream.stride + column;
  const float* stored = computed_now(job.stream.values + at);
  const Squares own_squares(job.factor, token);
  const StripTotal add_up(warp_sums, job.factor, warp);
  wait_for_turn(job);
  slice.start_input();
  values.start(stored);
  float squares = own_squares.load();

  // This warp's experts.
#pragma unroll 1
  for (int rank = first_rank + job.ranks;; rank += job.ranks) {
    slice.await_input();
    const float2 sums = slice.multiply();
    weighted = {fmaf(sums.x, factors.x, weighted.x), fmaf(sums.y, factors.y, weighted.y)};
    if (rank >= routing.token_rows) {
      break;
    }
    start_expert(rank, /*is_first=*/false);
    slice.start_input();
  }

  // The stream, with the next norm's gain and squares, in the first warp.
  if constexpr (Slice::kLacksRegisters) {
    slice.await_input();
  }
  const float total = add_up(warp, weighted, squares);
  const float value = values.get() + job.scale * total;
  if (warp != 0) {
    return;
  }
  if (lane_index() < kStripRows) {
    job.stream.values[at] = value;
    job.stream.normed[at] = round_to_bf16(value * gains.get());
  }
  squares = sum_lanes<1, kStripRows>(value * value);
  if (lane_index() == 0) {
    job.stream.squares[at / kStripRows] = squares;
  }
  end_turn(job);
}

template <class Slice>
void launch_slices(Queue& queue, const VectorProduct& job, const LaunchShape& shape) {
  enqueue(queue,
          job.ending == Ending::residual ? add_to_stream_kernel<Slice> : project_kernel<Slice>,
          shape, job);
}

}  // namespace moerun::gpu
