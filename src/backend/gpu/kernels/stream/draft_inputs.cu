#include "backend/gpu/kernels/common/lanes.cuh"
#include "backend/gpu/kernels/stream/draft_inputs.h"

namespace moerun::gpu {
namespace {

__device__ Bf16* cached_row(const HiddenCache& cache, int slot, int position) {
  if (cache.ring_rows > 0) {
    return cache.values + (slot * cache.ring_rows + position % cache.ring_rows) *
                              static_cast<std::int64_t>(cache.stride);
  }
  const std::int64_t page = cache.page_tables[slot * cache.table_stride + position / kPageTokens];
  return cache.values + (page * kPageTokens + position % kPageTokens) * cache.stride;
}

// Whether the block's sequence has a row at that distance from the block's.
__device__ bool has_row(const DraftInputs& job, int distance) {
  const int other = static_cast<int>(blockIdx.x) + distance;
  return other >= 0 && other < static_cast<int>(gridDim.x) &&
         job.rows[other].slot == job.rows[blockIdx.x].slot;
}

__global__ __launch_bounds__(kMaxStreamThreads,
                             1) void join_inputs_kernel(const __grid_constant__ JoinInputs job) {
  const std::int64_t index = blockIdx.x;
  const StepRow row = job.rows[index];
  const bool is_blank = job.blanks_first_token && row.position == 1;
  const Bf16* hidden = row.position > 0 && !has_row(job, -1)
                           ? cached_row(job.hidden, row.slot, row.position - 1)
                           : nullptr;
  const int width = job.stream.width;
  const Bf16* embedding = job.stream.normed + index * job.stream.stride;
  Bf16* joined = job.joined + index * job.joined_stride;
  start_next_kernel();
  wait_for_inputs();
#pragma unroll 4
  for (int column = threadIdx.x; column < width; column += blockDim.x) {
    const Bf16 first = is_blank ? Bf16{0} : embedding[column];
    const Bf16 second = hidden == nullptr ? Bf16{0} : hidden[column];
    joined[column] = first;
    joined[width + column] = second;
    job.stream.values[index * job.stream.stride + column] = 0;
  }
  for (int column = 2 * width + threadIdx.x; column < job.joined_stride; column += blockDim.x) {
    joined[column] = 0;
  }
}

__global__ __launch_bounds__(kMaxStreamThreads,
                             1) void keep_hidden_kernel(const __grid_constant__ KeepHidden job) {
  constexpr int kThreadColumns = 4 * kStreamFours;
  const std::int64_t index = blockIdx.x;
  const StepRow row = job.rows[index];
  const int width = job.stream.width;
  // Two rows must not write one place of a ring.
  const bool is_cached = job.hidden.ring_rows == 0 || !has_row(job, job.hidden.ring_rows);
  Bf16* cached = is_cached ? cached_row(job.hidden, row.slot, row.position) : nullptr;
  Bf16* next = has_row(job, 1) ? job.joined + (index + 1) * job.joined_stride + width : nullptr;
  float last_gains[kThreadColumns];
  float hidden_gains[kThreadColumns];
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) {
    const int column = i * blockDim.x + threadIdx.x;
    last_gains[i] = column < width ? job.last_norm.gain[column] : 0;
    hidden_gains[i] = column < width ? job.hidden_norm.gain[column] : 0;
  }
  start_next_kernel();
  wait_for_inputs();

  // Both norms' sums at once: the first one's factor can be applied to the second's.
  float values[kThreadColumns];
  float2 squares = {};
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) {
    const int column = i * blockDim.x + threadIdx.x;
    const float value = column < width ? job.stream.values[index * job.stream.stride + column] : 0;
    values[i] = value * last_gains[i];
    squares = {squares.x + value * value, squares.y + values[i] * values[i]};
  }
  squares = sum_block(squares);
  const float first = rsqrtf(squares.x / width + job.last_norm.epsilon);
  const float both = first * rsqrtf(first * first * squares.y / width + job.hidden_norm.epsilon);
#pragma unroll
  for (int i = 0; i < kThreadColumns; ++i) {
    const int column = i * blockDim.x + threadIdx.x;
    const Bf16 value = round_to_bf16(values[i] * both * hidden_gains[i]);
    if (column < width && cached != nullptr) {
      cached[column] = value;
    }
    if (column < width && next != nullptr) {
      next[column] = value;
    }
  }
  if (job.drawn != nullptr && threadIdx.x == 0) {
    job.next_tokens[row.slot] = max(job.drawn[index], 0);
  }
}

}  // namespace

void launch_kernel(Queue& queue, const JoinInputs& job, const LaunchShape& shape) {
  enqueue(queue, join_inputs_kernel, shape, job);
}

void launch_kernel(Queue& queue, const KeepHidden& job, const LaunchShape& shape) {
  enqueue(queue, keep_hidden_kernel, shape, job);
}

}  // namespace moerun::gpu
