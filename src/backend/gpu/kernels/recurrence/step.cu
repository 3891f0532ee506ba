// One token of Mamba-2 or the delta rule, all in f32, and the gate and norm that follow either.
#include "backend/gpu/kernels/common/sm90.cuh"
#include "backend/gpu/kernels/recurrence/recurrence.cuh"

namespace moerun::gpu {
namespace {

constexpr int kNormThreads = GateAndNorm::kThreads;

// The first three warps each convolve one of these.
enum Part : std::uint8_t { kQuery, kKey, kValue, kParts };

// The delta rule's norm spans a head, so its parts are a
// cluster. The state is in registers before the kernel waits.
__global__ __launch_bounds__(kMaxHeadRows* kRowLanes, 2) void recurrent_step_kernel(
    const __grid_constant__ RecurrentStep job) {
  __shared__ float4 parts[kParts][kStateSize / 4];
  __shared__ float4 warp_squares[kMaxHeadRows / kRowsOfSquare];
  const bool is_clustered = job.is_delta && job.finishes && gridDim.z > 1;
  if (is_clustered) {
    join_cluster();
  }
  const int warp = warp_index();
  const int head = blockIdx.x;
  const int block_rows = blockDim.x / kRowLanes;
  const int head_row = blockIdx.z * block_rows + threadIdx.x / kRowLanes;
  const RowRun run = job.rows[blockIdx.y];
  const int column = head * job.head_rows + head_row;
  const int quarter = threadIdx.x % kRowLanes;
  StateRow state(job, run, column);
  const HeadDecay head_decay(job, head);
  const float skip = job.is_delta ? 0 : job.skip[head];
  const float gain = job.norm.gain[job.is_delta ? head_row : column];
  const float* projected = projected_row(job.convolution, run.first_row);

  const int first_channel = warp == kValue
                                ? job.value_channel + head * job.head_rows + blockIdx.z * block_rows
                                : (warp == kKey ? job.key_channel : job.query_channel) +
                                      job.key_head_of(head) * kStateSize;
  const int channel = first_channel + 4 * lane_index();
  const bool convolves = warp < kValue || (warp == kValue && 4 * lane_index() < block_rows);
  StartedConvolution started{};
  if (convolves) {
    SlidingConvolution sliding(job.convolution, channel);
    sliding.recall(job.convolution, run, channel);
    started = sliding.start();
  }
  const unsigned later_row = blockIdx.y + job.rows_ahead;
  if (job.rows_ahead > 0 && later_row < gridDim.y && threadIdx.x == blockDim.x - 1) {
    prefetch_to_l2(state_of(job, job.rows[later_row], head * job.head_rows),
                   job.head_rows * kStateSize * sizeof(float));
  }
  start_next_kernel();
  wait_for_inputs();

  const float step_input = projected[job.step_column + head];
  const float beta_input = projected[job.beta_column + head];
  const float gate_input = projected[job.gate_column + column];
  if (convolves) {
    const float4 input = load_four(projected + job.convolved_column + channel);
    parts[warp][lane_index()] = after_convolution(job, channel, started.finish(input));
    if (warp == kValue || (job.owns_keys(head) && blockIdx.z == 0)) {
      *history_of(job.convolution, run.slot, run.first_position, channel) = input;
    }
  }
  const float step = head_decay.step(step_input);
  const float decay = expf(-head_decay.rate * step);
  __syncthreads();

  const float value = reinterpret_cast<const float*>(parts[kValue])[threadIdx.x / kRowLanes];
  const float y = state.advance(job, parts[kQuery], parts[kKey], {value, step, decay, beta_input}) +
                  skip * value;

  float gated = y * silu(gate_input);
  const float squares = sum_lanes<kRowLanes>(job.is_delta ? y * y : gated * gated);
  // Before the state's stores, which the cluster's barrier would wait for.
  if (is_clustered) {
    wait_for_cluster();
    if (lane_index() < gridDim.z) {
      send_to_block(lane_index(), shared_address(&warp_squares[head_row / kRowsOfSquare]),
                    {squares, 0, 0, 0});
    }
    gather_lanes();
    arrive_in_cluster();
  } else if (lane_index() == 0) {
    warp_squares[warp].x = squares;
  }
  state.store();

  const int at = run.first_row * job.width() + column;
  if (!job.finishes) {
    if (quarter == 0) {
      job.raw[at] = y;
    }
    return;
  }
  if (job.is_delta) {
    is_clustered ? wait_for_cluster() : __syncthreads();
    const float part =
        lane_index() * kRowsOfSquare < job.head_rows ? warp_squares[lane_index()].x : 0;
    gated *= rsqrtf(__fdividef(sum_lanes(part), job.head_rows) + job.norm.epsilon);
  } else if (lane_index() == 0) {
    job.squares[at / kRowsOfSquare] = squares;
  }
  if (quarter == 0) {
    job.mixed[at] = round_to_bf16(gated * gain);
  }
}

__global__ __launch_bounds__(kNormThreads) void gate_and_norm_kernel(
    const __grid_constant__ GateAndNorm job) {
  wait_then_start_next();
  const float* gates = projected_row(job.convolution, blockIdx.x) + job.gate_column;
  float* raw = job.raw + blockIdx.x * job.width();
  Bf16* mixed = job.mixed + blockIdx.x * job.width();
  if (job.is_delta) {
    const bool is_inside = 4 * lane_index() < job.head_rows;
    const int row = is_inside ? 4 * lane_index() : 0;
#pragma unroll 2
    for (int head = warp_index(); head < job.heads; head += kNormThreads / kWarpLanes) {
      const int at = head * job.head_rows + row;
      const float4 y = load_four(raw + at);
      const float4 gate = silu(load_four(gates + at)) * load_four(job.norm.gain + row);
      const float squares = sum_lanes(is_inside ? sum_four(y * y) : 0);
      if (is_inside) {
        store_rounded(mixed + at, y * gate * rsqrtf(squares / job.head_rows + job.norm.epsilon));
      }
    }
    return;
  }
  float squares = 0;
#pragma unroll 4
  for (int at = 4 * threadIdx.x; at < job.width(); at += 4 * kNormThreads) {
    const float4 gated = load_four(raw + at) * silu(load_four(gates + at));
    squares += sum_four(gated * gated);
  }
  const float factor = rsqrtf(sum_block(squares) / job.width() + job.norm.epsilon);
  for (int at = 4 * threadIdx.x; at < job.width(); at += 4 * kNormThreads) {
    const float4 gated = load_four(raw + at) * silu(load_four(gates + at));
    store_rounded(mixed + at, gated * load_four(job.norm.gain + at) * factor);
  }
}

}  // namespace

void launch_kernel(Queue& queue, const RecurrentStep& job, const LaunchShape& shape) {
  queue.launch(recurrent_step_kernel, shape, job);
}

void launch_kernel(Queue& queue, const GateAndNorm& job, const LaunchShape& shape) {
  queue.launch(gate_and_norm_kernel, shape, job);
}

}  // namespace moerun::gpu
