// A few tokens of Mamba-2 or the delta rule, all in f32, and the gate and norm that follow either.
#include "backend/gpu/kernels/common/sm90.cuh"
#include "backend/gpu/kernels/recurrence/recurrence.cuh"

namespace moerun::gpu {
namespace {

constexpr int kNormThreads = GateAndNorm::kThreads;

// The first three warps each convolve one of these, and the next finds the head's factors.
enum Part : std::uint8_t { kQuery, kKey, kValue, kFactors };

// What a token brings to a block's rows of the state.
struct Token {
  float4 parts[kFactors][kStateSize / 4];
  float step;
  float decay;
  float beta;

  __device__ float value() const {
    return reinterpret_cast<const float*>(parts[kValue])[threadIdx.x / kRowLanes];
  }
  __device__ float advance(const Recurrence& job, StateRow& state) const {
    return state.advance(job, parts[kQuery], parts[kKey], {value(), step, decay, beta});
  }
};

// A thread's share in making up to kRows Tokens.
template <int kRows>
class TokenMaker {
 public:
  __device__ TokenMaker(const RecurrentStep& job, const RowRun& run)
      : job_(job),
        run_(run),
        part_(warp_index()),
        channel_(first_channel() + 4 * lane_index()),
        convolves_(part_ < kValue || (part_ == kValue && 4 * lane_index() < block_rows())),
        decay_(job, blockIdx.x) {
    if (convolves_) {
      sliding_ = SlidingConvolution(job.convolution, channel_);
      sliding_.recall(job.convolution, run.slot, run.first_position - run.replays, channel_);
      started_ = sliding_.start();
    }
  }

  __device__ static int block_rows() { return blockDim.x / kRowLanes; }

  __device__ void make_replays(Token* tokens) {
    const int first = run_.first_position - run_.replays;
    make(
        tokens, run_.replays,
        [&](int i) { return *history_of(job_.convolution, run_.slot, first + i, channel_); },
        [&](int i) { return head_history(first + i); }, /*is_new=*/false);
  }

  __device__ void make_rows(Token* tokens) {
    const auto row = [&](int i) { return projected_row(job_.convolution, run_.first_row + i); };
    make(
        tokens, run_.rows,
        [&](int i) { return load_four(row(i) + job_.convolved_column + channel_); },
        [&](int i) {
          return HeadInputs{row(i)[job_.step_column + blockIdx.x],
                            row(i)[job_.beta_column + blockIdx.x]};
        },
        /*is_new=*/true);
  }

 private:
  __device__ int first_channel() const {
    if (part_ == kValue) {
      return job_.value_channel + blockIdx.x * job_.head_rows + blockIdx.z * block_rows();
    }
    return (part_ == kKey ? job_.key_channel : job_.query_channel) +
           job_.key_head_of(blockIdx.x) * kStateSize;
  }

  __device__ HeadInputs& head_history(int position) const {
    return job_.head_history[history_row(run_.slot, position) * job_.heads + blockIdx.x];
  }

  template <class LoadChannels, class LoadHead>
  __device__ void make(Token* tokens, int count, const LoadChannels& load_channels,
                       const LoadHead& load_head, bool is_new) {
    if (convolves_) {
      const bool keeps = part_ == kValue || (job_.owns_keys(blockIdx.x) && blockIdx.z == 0);
      float4 inputs[kRows];
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        inputs[i] = i < count ? load_channels(i) : float4{};
      }
#pragma unroll
      for (int i = 0; i < kRows && i < count; ++i) {
        const float4 sum = kRows == 1 ? started_.finish(inputs[i]) : sliding_.push(inputs[i]);
        tokens[i].parts[part_][lane_index()] = after_convolution(job_, channel_, sum);
        if (is_new && keeps) {
          *history_of(job_.convolution, run_.slot, run_.first_position + i, channel_) = inputs[i];
        }
      }
    } else if (part_ == kFactors && lane_index() < count) {
      const HeadInputs inputs = load_head(lane_index());
      Token& token = tokens[lane_index()];
      token.step = decay_.step(inputs.step);
      token.decay = expf(-decay_.rate * token.step);
      token.beta = sigmoid(inputs.beta);
      if (is_new && run_.drafts > 0 && blockIdx.z == 0) {
        head_history(run_.first_position + lane_index()) = inputs;
      }
    }
  }

  const RecurrentStep& job_;
  const RowRun& run_;
  int part_;
  int channel_;
  bool convolves_;
  HeadDecay decay_;
  SlidingConvolution sliding_;
  StartedConvolution started_;
};

// The delta rule's norm spans a head, so its parts are a cluster. The lanes of a state's row take
// turns at finishing its tokens.
template <int kRows>
__global__ __launch_bounds__(
    kMaxHeadRows* kRowLanes,
    kRows == 1 ? 2 : 1) void recurrent_step_kernel(const __grid_constant__ RecurrentStep job) {
  constexpr int kOwnTokens = ceil_div(kRows, kRowLanes);
  __shared__ Token tokens[kRows];
  __shared__ float4 warp_squares[kRows][kMaxHeadRows / kRowsOfSquare];
  const bool is_clustered = job.is_delta && job.finishes && gridDim.z > 1;
  if (is_clustered) {
    join_cluster();
  }
  RowRun run = job.runs[blockIdx.y];
  if constexpr (kRows == 1) {
    run = {run.first_row, 1, run.first_position, run.slot};
  }
  const int head = blockIdx.x;
  const int head_row = blockIdx.z * TokenMaker<kRows>::block_rows() + threadIdx.x / kRowLanes;
  const int column = head * job.head_rows + head_row;
  const int quarter = threadIdx.x % kRowLanes;
  const int warp_row = lane_index() / kRowLanes;

  // Before the wait: the state, and the drafts that it has yet to take.
  StateRow state(job, run, column);
  const float skip = job.is_delta ? 0 : job.skip[head];
  const float gain = job.norm.gain[job.is_delta ? head_row : column];
  TokenMaker<kRows> maker(job, run);
  const unsigned later_run = blockIdx.y + job.runs_ahead;
  if (job.runs_ahead > 0 && later_run < gridDim.y && threadIdx.x == blockDim.x - 1) {
    prefetch_to_l2(state_of(job, job.runs[later_run], head * job.head_rows),
                   job.head_rows * kStateSize * sizeof(float));
  }
  start_next_kernel();
  if (run.replays > 0) {
    maker.make_replays(tokens);
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < run.replays; ++i) {
      tokens[i].advance(job, state);
    }
    __syncthreads();
  }
  wait_for_inputs();

  // The step's own tokens.
  float gates[kOwnTokens];
  float results[kOwnTokens] = {};
#pragma unroll
  for (int own = 0; own < kOwnTokens; ++own) {
    const int i = own * kRowLanes + quarter;
    const float* projected = projected_row(job.convolution, run.first_row + i);
    gates[own] = i < run.rows ? projected[job.gate_column + column] : 0;
  }
  maker.make_rows(tokens);
  __syncthreads();
#pragma unroll 1
  for (int i = 0; i < run.rows; ++i) {
    if (i == run.rows - run.drafts) {
      state.store();
    }
    const float y = tokens[i].advance(job, state) + skip * tokens[i].value();
#pragma unroll
    for (int own = 0; own < kOwnTokens; ++own) {
      results[own] = i == own * kRowLanes + quarter ? y : results[own];
    }
  }

  // The squares go out before the state's stores, which the cluster's barrier would wait for.
  if (is_clustered) {
    wait_for_cluster();
  }
  float squares[kOwnTokens];
#pragma unroll
  for (int own = 0; own < kOwnTokens; ++own) {
    const int i = own * kRowLanes + quarter;
    gates[own] = results[own] * ((job.has_sigmoid_gate ? 1 : gates[own]) * sigmoid(gates[own]));
    const float normed = job.is_delta ? results[own] : gates[own];
    squares[own] = sum_lanes<kRowLanes>(normed * normed);
    if (i < run.rows && is_clustered && warp_row < gridDim.z) {
      send_to_block(warp_row, shared_address(&warp_squares[i][head_row / kRowsOfSquare]),
                    {squares[own], 0, 0, 0});
    } else if (i < run.rows && !is_clustered && warp_row == 0) {
      warp_squares[i][head_row / kRowsOfSquare].x = squares[own];
    }
  }
  if (is_clustered) {
    gather_lanes();
    arrive_in_cluster();
  }
  if (run.drafts == 0) {
    state.store();
  }
  if (job.finishes && job.is_delta) {
    is_clustered ? wait_for_cluster() : __syncthreads();
  }

  // The gate and the norm.
#pragma unroll
  for (int own = 0; own < kOwnTokens; ++own) {
    const int i = own * kRowLanes + quarter;
    const int at = (run.first_row + i) * job.width() + column;
    if (job.finishes && job.is_delta) {
      const auto of_warp = [&](int warp) {
        return i < run.rows && warp * kRowsOfSquare < job.head_rows ? warp_squares[i][warp].x : 0;
      };
      const float sum = sum_lanes<kRowLanes>(of_warp(warp_row) + of_warp(warp_row + kRowsOfSquare));
      gates[own] *= rsqrtf(__fdividef(sum, job.head_rows) + job.norm.epsilon);
    }
    if (i < run.rows && !job.finishes) {
      job.raw[at] = results[own];
    } else if (i < run.rows) {
      job.mixed[at] = round_to_bf16(gates[own] * gain);
      if (!job.is_delta && warp_row == 0) {
        job.squares[at / kRowsOfSquare] = squares[own];
      }
    }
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
      const float4 z = load_four(gates + at);
      const float4 gate =
          (job.has_sigmoid_gate ? sigmoid(z) : silu(z)) * load_four(job.norm.gain + row);
      const float squares = sum_lanes(is_inside ? sum_four(y * y) : 0);
      if (is_inside) {
        store_rounded(mixed + at, y * gate * rsqrtf(squares / job.head_rows + job.norm.epsilon));
      }
    }
    return;
  }
  const int width = job.width() / gridDim.y;
  const int first = blockIdx.y * width + 4 * threadIdx.x;
  const int end = (blockIdx.y + 1) * width;
  float squares = 0;
#pragma unroll 4
  for (int at = first; at < end; at += 4 * blockDim.x) {
    const float4 gated = load_four(raw + at) * silu(load_four(gates + at));
    squares += sum_four(gated * gated);
  }
  const float factor = rsqrtf(sum_block(squares) / width + job.norm.epsilon);
  for (int at = first; at < end; at += 4 * blockDim.x) {
    const float4 gated = load_four(raw + at) * silu(load_four(gates + at));
    store_rounded(mixed + at, gated * load_four(job.norm.gain + at) * factor);
  }
}

}  // namespace

void launch_kernel(Queue& queue, const RecurrentStep& job, const LaunchShape& shape) {
  enqueue(queue, job.has_lone_rows ? recurrent_step_kernel<1> : recurrent_step_kernel<kShortRows>,
          shape, job);
}

void launch_kernel(Queue& queue, const GateAndNorm& job, const LaunchShape& shape) {
  enqueue(queue, gate_and_norm_kernel, shape, job);
}

}  // namespace moerun::gpu
