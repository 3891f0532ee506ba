// The product of decode: a block takes one strip of the weights and one row of the input, and its
// warps each take a slice of the columns. A tier supplies the class that multiplies a slice:
//
//   aim_at(row)                   says where the input is
//   start_weights(strip)          and start_input() may begin to load them
//   await_input()                 is called if the input was started last
//   multiply()                    returns the sum of the strip's row i, in lanes 2i and 2i + 1
//
// A warp runs only about one instruction in ten cycles here, and an SM's loads return in order. So
// the input is started first if it is ready, and then the weights. One warp prepares the ending
// while they are on their way.
#pragma once

#include "backend/gpu/kernels/memory/copy.cuh"
#include "backend/gpu/kernels/products/product.cuh"
#include "backend/gpu/kernels/products/strip_total.cuh"
#include "backend/gpu/kernels/routing/routing.cuh"

namespace moerun::gpu {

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

__device__ inline bool is_stored(const VectorProduct& job, int strip) {
  return job.ending == Ending::store ||
         (job.last_strip_out != nullptr && strip + 1 == job.weights.strips);
}

// Where a lane's row of the strip goes, for a row of the result.
__device__ inline void* target_of(const VectorProduct& job, int row, int strip) {
  const int own_row = lane_index() % kStripRows;
  const bool is_gated = job.ending == Ending::gated;
  const std::int64_t at = std::int64_t{row} * (is_gated ? job.weights.rows() : job.out_stride) +
                          (strip * kStripRows + own_row);
  if (job.last_strip_out != nullptr && strip + 1 == job.weights.strips) {
    return job.last_strip_out + (row * kStripRows + own_row);
  }
  return job.ending == Ending::store ? static_cast<void*>(job.out + at)
                                     : job.inner + (at >> (is_gated ? 1 : 0));
}

// By the warp that has made all of a token's choices, for a product by down that starts later.
__device__ inline void pass_choices_on(const VectorProduct& job, int token, int choice) {
  const float weight = routing_weight(job.routing, token, choice);
  if (lane_index() < job.routing.token_rows) {
    const int row = token * job.routing.token_rows + lane_index();
    job.routed.experts[row] = choice;
    job.routed.weights[row] = weight;
  }
}

// All endings but the residual one.
template <class Slice>
__global__ __launch_bounds__(kMaxSlices* kWarpLanes,
                             2) void project_kernel(const __grid_constant__ VectorProduct job) {
  using Total = StripTotal<void*>;
  const Routing& routing = job.routing;
  const PackedMatrix& weights = job.weights;
  const int rank = blockIdx.x;
  const int token = blockIdx.y;
  const int strip = blockIdx.z;
  const int row = token * routing.token_rows + rank;
  const int warp = warp_index();
  Slice slice(job, warp, warp);

  // The input, if it can come before the weights.
  const bool is_chosen = rank < job.chosen_rows;
  const bool waits_later = !is_chosen && (job.starts_early || job.mode == ProductMode::picked);
  Scores scores;
  if (is_chosen) {
    const float* of_token = scores_of(routing, token);
    wait_then_start_next();  // In this order, because the next kernel reads the scores early.
    scores = Scores(of_token);
  }
  int input_row = job.reads_stream ? token : row;
  const auto aim_at_input = [&] {
    slice.aim_at(job.input + static_cast<std::int64_t>(input_row) * weights.columns());
  };
  if (!waits_later) {
    aim_at_input();
    slice.start_input();
  }

  // The weights.
  int expert = rank + job.expert_shift;
  int choice = 0;
  if (is_chosen && job.mode == ProductMode::fused) {
    choice = choose_experts(routing, scores, rank + 1);
    expert = from_lane(choice, rank);
  } else if (is_chosen) {
    expert = job.routed.experts[row];
  }
  const std::uint8_t* source = weights.resident_strip(expert, strip);
  if (weights.places != nullptr) {
    if (is_chosen) {
      fetch_expert(job, expert, strip);
    }
    source = weights.placed_strip(expert, strip);
  }
  slice.start_weights(source);

  // The ending, and the input if it had to wait.
  if (waits_later) {
    input_row = job.mode == ProductMode::picked ? job.input_rows[row].index : input_row;
    aim_at_input();
  }
  const Total total(warp);
  const bool ends = warp == job.ending_warp;
  const auto start_late_input = [&] {
    if (waits_later) {
      wait_for_turn(job);
      slice.start_input();
    }
  };
  bool stores = false;
  if (ends) {
    const int stack_row = weights.strip_index(expert, strip) * kStripRows + Total::own_row();
    const float bias = weights.bias == nullptr ? 0 : weights.bias[stack_row];
    float scale = weights.row_scales == nullptr ? 1 : weights.row_scales[stack_row];
    if (is_chosen && job.scales_inputs()) {
      scale *= input_scale(routing, scores_of(routing, token), expert);
    }
    if (!job.starts_early && strip == 0 && rank + 1 == job.chosen_rows &&
        job.mode == ProductMode::fused) {
      pass_choices_on(job, token, choice);
    }
    void* const target = computed_now(target_of(job, row, strip));
    stores = computed_now(int{is_stored(job, strip)}) != 0;
    const Factor factor(job.factor, input_row);
    total.clear_absent_warps();
    start_late_input();
    total.keep({scale * factor.load(), bias, target});
  } else {
    start_late_input();
  }
  if (waits_later) {
    slice.await_input();
  }

  // The product.
  const float sum = slice.multiply();
  total.add(sum);
  if (!ends) {
    return;
  }
  void* to = nullptr;
  const float value = total.result(to);
  const float up = from_partner(value, 1);
  if (lane_index() >= kStripRows) {
    return;
  }
  if (stores) {
    *static_cast<float*>(to) = value * job.scale;
  } else if (job.ending == Ending::gated) {
    if (lane_index() % 2 == 0) {
      *static_cast<Bf16*>(to) = round_to_bf16(activate(job.activation, value, up));
    }
  } else {
    const float gate = job.out == nullptr ? 0 : job.out[static_cast<Bf16*>(to) - job.inner];
    *static_cast<Bf16*>(to) =
        round_to_bf16(job.ending == Ending::rounded ? value : activate_apart(job, gate, value));
  }
  end_turn(job);
}

// A row's place in the stream, and its gain in the next norm.
struct StreamTarget {
  int at;
  float gain;
};

// The residual ending. With a pending factor, it has no bias. A block takes its strip of all the
// token's experts, so the weighted sum needs no atomics.
template <class Slice>
__global__ __launch_bounds__(kMaxSlices* kWarpLanes, 2) void add_to_stream_kernel(
    const __grid_constant__ VectorProduct job) {
  using Total = StripTotal<StreamTarget>;
  const int warp = warp_index();
  const int token = blockIdx.y;
  const int strip = blockIdx.z;
  const Routing& routing = job.routing;
  const PackedMatrix& weights = job.weights;
  const int first_rank = min(warp * job.slices_inverse >> 8, job.ranks - 1);
  const int part = warp - first_rank * job.slices;
  Slice slice(job, part, warp);

  // The routing. The kernel ahead has passed it on, or else waited for the scores before it let
  // this one start.
  int choice = lane_index();
  float weight = 1;
  if (job.chosen_rows > 0 && !job.starts_early) {
    const int row = token * routing.token_rows + min(lane_index(), routing.token_rows - 1);
    choice = job.routed.experts[row];
    weight = job.routed.weights[row];
  }
  const auto aim_at_input = [&](int rank) {
    slice.aim_at(job.input + (token * routing.token_rows + rank) * weights.columns());
  };
  aim_at_input(first_rank);
  if (!job.starts_early) {
    slice.start_input();
  } else if (job.chosen_rows > 0) {
    choice = choose_experts(routing, Scores(scores_of(routing, token)), job.chosen_rows);
  }

  // An expert's weights. Nothing waits for its bias and scale until they are multiplied.
  float bias = 0;
  float row_scale = 1;
  const auto start_expert = [&](int rank) {
    const int expert = from_lane(choice, rank);
    const std::uint8_t* source = weights.resident_strip(expert, strip);
    if (weights.places != nullptr) {
      if (job.fetch.sources != nullptr && job.fetch.sources[expert] != nullptr) {
        wait_for_inputs();  // The kernel ahead is fetching it.
      }
      source = weights.placed_strip(expert, strip);
    }
    slice.start_weights(source);
    const int stack_row = weights.strip_index(expert, strip) * kStripRows + lane_index() / 2;
    if (weights.bias != nullptr && part == 0) {
      bias = weights.bias[stack_row];
    }
    if (weights.row_scales != nullptr) {
      row_scale = weights.row_scales[stack_row];
    }
  };
  start_expert(first_rank);
  if (job.is_routed() && (job.starts_early || job.chosen_rows == 0)) {
    weight = routing_weight(routing, token, choice);
  }

  // The ending, and the input if it had to wait.
  const Total total(warp);
  const bool ends = warp == job.ending_warp;
  const auto start_late_input = [&] {
    if (job.starts_early) {
      wait_for_turn(job);
      slice.start_input();
    }
  };
  if (ends) {
    const int column = strip * kStripRows + Total::own_row();
    const StreamTarget target{token * job.stream.stride + column, job.next_gain[column]};
    const float* stored = computed_now(job.stream.values + target.at);
    const Factor factor(job.factor, token);
    if (strip == 0 && job.is_routed() && lane_index() < routing.token_rows) {
      count_row(routing, choice);
    }
    total.clear_absent_warps();
    start_late_input();
    const float before = *stored;
    total.keep({job.scale * factor.load(), before, target});
  } else {
    start_late_input();
  }
  if (job.starts_early) {
    slice.await_input();
  }

  // This warp's experts.
  float weighted = 0;
#pragma unroll 1
  for (int rank = first_rank;;) {
    const float own_weight = from_lane(weight, rank);
    weighted = fmaf(fmaf(slice.multiply(), row_scale, bias), own_weight, weighted);
    rank += job.ranks;
    if (rank >= routing.token_rows) {
      break;
    }
    aim_at_input(rank);
    slice.start_input();
    start_expert(rank);
  }

  // The stream, with the next norm's gain and squares.
  total.add(weighted);
  if (!ends) {
    return;
  }
  StreamTarget target;
  const float value = total.result(target);
  if (lane_index() < kStripRows) {
    job.stream.values[target.at] = value;
    job.stream.normed[target.at] = round_to_bf16(value * target.gain);
  }
  const float squares = sum_lanes<1, kStripRows>(value * value);
  if (lane_index() == 0) {
    job.stream.squares[static_cast<unsigned>(target.at) / kStripRows] = squares;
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
