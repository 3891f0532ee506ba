// Mamba-2 and the delta rule over many tokens, one after another, with the state in registers.
#include "backend/gpu/kernels/recurrence/recurrence.cuh"

namespace moerun::gpu {
namespace {

constexpr int kBlockRows = PlainScan::kBlockRows;
constexpr int kThreads = kBlockRows * kRowLanes;
constexpr int kHeldTokens = 16;

// What a block needs of one token.
struct Token {
  float4 query[kStateSize / 4];
  float4 key[kStateSize / 4];
  float4 values[kBlockRows / 4];
  float step;
  float decay;
  float beta;
};

// By one warp. `column` is the block's first.
__device__ void load_token(const PlainScan& job, int row, int head, int column, Token& token) {
  const int lane = lane_index();
  const float* channels = job.unrounded + row * job.convolution.channels + 4 * lane;
  const int key_head = job.key_head_of(head);
  token.query[lane] = load_four(channels + job.query_channel + key_head * kStateSize);
  token.key[lane] = load_four(channels + job.key_channel + key_head * kStateSize);
  if (lane < kBlockRows / 4) {
    token.values[lane] = load_four(channels + job.value_channel + column);
  }
  if (lane == 0) {
    const float* projected = projected_row(job.convolution, row);
    const HeadDecay head_decay(job, head);
    token.step = head_decay.step(projected[job.step_column + head]);
    token.decay = expf(-head_decay.rate * token.step);
    token.beta = sigmoid(projected[job.beta_column + head]);
  }
}

__global__ __launch_bounds__(kThreads) void scan_kernel(const __grid_constant__ PlainScan job) {
  __shared__ Token tokens[kHeldTokens];
  const RowRun sequence = job.sequences[blockIdx.z];
  const int head = blockIdx.y;
  const int first_column = head * job.head_rows + blockIdx.x * kBlockRows;
  const int place = threadIdx.x / kRowLanes;
  const float skip = job.is_delta ? 0 : job.skip[head];
  StateRow state(job, sequence, first_column + place);
#pragma unroll 1
  for (int done = 0; done < sequence.rows; done += kHeldTokens) {
    const int first_row = sequence.first_row + done;
    const int count = min(kHeldTokens, sequence.rows - done);
    __syncthreads();
    for (int i = threadIdx.x / kWarpLanes; i < count; i += kThreads / kWarpLanes) {
      load_token(job, first_row + i, head, first_column, tokens[i]);
    }
    __syncthreads();
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const Token& token = tokens[i];
      const float value = reinterpret_cast<const float*>(token.values)[place];
      const float y =
          state.advance(job, token.query, token.key, {value, token.step, token.decay, token.beta});
      if (threadIdx.x % kRowLanes == 0) {
        job.raw[(first_row + i) * job.width() + first_column + place] = y + skip * value;
      }
    }
  }
  state.store();
}

}  // namespace

void launch_kernel(Queue& queue, const PlainScan& job, const LaunchShape& shape) {
  enqueue(queue, scan_kernel, shape, job);
}

}  // namespace moerun::gpu
