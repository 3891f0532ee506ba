// The product of decode: a block takes one strip of the weights and one row of the input, and its
// warps each take a slice of the columns. A tier supplies the class that multiplies a slice:
//
//   aim_at(row)                   says where the input is
//   start_weights(expert, strip)  and start_input() may begin to load them
//   await_input()                 is called if the input was started last
//   multiply()                    returns the sums of the lane's two rows, which each
//                                 group of four lanes then adds up
#pragma once

#include "backend/gpu/kernels/products/activation.cuh"
#include "backend/gpu/kernels/products/product.h"
#include "backend/gpu/kernels/routing/routing.cuh"
#include "backend/gpu/runtime.h"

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
  wait_then_start_next();
}

// All endings but the residual one.
template <class Slice>
__global__ __launch_bounds__(kMaxSlices* kWarpLanes,
                             2) void project_kernel(const __grid_constant__ VectorProduct job) {
  alignas(8) __shared__ StripTotal::Shared warp_sums;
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
  int expert = !job.is_routed() ? 0 : routing.experts + rank - routing.top_k;
  float scale = 1;
  const bool is_routed = job.is_routed() && rank < routing.top_k;
  if (is_routed) {
    wait_then_start_next();  // In this order, because the next kernel reads the scores early.
    slice.start_input();
    if (job.mode == ProductMode::fused) {
      const Choice choice = choose_experts(routing, token, rank + 1);
      expert = from_lane(choice.expert, rank);
      scale = from_lane(input_scale(routing, choice), rank);
    } else {
      expert = job.routed.experts[row];
      scale = job.scales_inputs() ? job.routed.input_scales[row] : 1;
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
    slice.await_input();
  }
  const float value = add_up(warp, slice.multiply(), squares) * scale + bias;
  if (warp != 0) {
    return;
  }
  const float up = from_partner(value, 1);
  const int column = strip * kStripRows + own_row;
  if (lane_index() >= kStripRows) {
    return;
  }
  const std::int64_t at = static_cast<std::int64_t>(row) * job.out_stride + column;
  if (job.ending == Ending::store) {
    job.out[at] = value * job.scale;
  } else if (job.ending == Ending::activated) {
    job.inner[at] = round_to_bf16(activate(job.activation, job.out[at], value));
  } else if (own_row % 2 == 0) {
    job.inner[(static_cast<std::int64_t>(row) * job.weights.rows() + column) / 2] =
        round_to_bf16(activate(job.activation, value, up));
  }
}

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
  Choice choice;
  float weight = 1;
  if (job.is_routed()) {
    choice = choose_rows(routing, token);
    weight = routing_weight(routing, token, choice);
  }

  const int column = strip * kStripRows + lane_index() % kStripRows;
  const int at = token * job.stream.stride + column;
  const int first_rank = warp * job.slices_inverse >> 8;
  const int part = warp - first_rank * job.slices;
  Slice slice(job, part, warp);
  const float gain = job.next_gain[column];
  float* stored = computed_now(job.stream.values + at);
  const Squares own_squares(job.factor, token);
  const StripTotal add_up(warp_sums, job.factor, warp);
  float value = 0;
  float squares = 0;
  float2 weighted = {};
#pragma unroll 1
  for (int rank = first_rank; rank < routing.token_rows; rank += job.ranks) {
    const int expert = from_lane(choice.expert, rank);
    slice.start_weights(expert, strip);
    float2 bias = {};
    if (job.weights.bias != nullptr && part == 0 && lane_index() % 4 == 0) {
      const float* biases = job.weights.bias + job.weights.strip_index(expert, strip) * kStripRows;
      bias = *reinterpret_cast<const float2*>(biases + lane_index() / 2);
    }
    if (job.is_routed() && strip == 0 && part == 0 && lane_index() == 0) {
      count_row(routing, expert);
    }
    const float own_weight = from_lane(weight, rank);
    slice.aim_at(job.input + (token * routing.token_rows + rank) * job.weights.columns());
    wait_for_turn(job);
    slice.start_input();
    value = *stored;
    squares = own_squares.load();
    slice.await_input();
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

template <class Slice>
void launch_slices(Queue& queue, const VectorProduct& job, const LaunchShape& shape) {
  queue.launch(job.ending == Ending::residual ? add_to_stream_kernel<Slice> : project_kernel<Slice>,
               shape, job);
}

}  // namespace moerun::gpu
