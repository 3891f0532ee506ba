// Causal convolutions over runs of rows. A thread takes four channels through a whole run.
#include "backend/gpu/kernels/recurrence/recurrence.cuh"

namespace moerun::gpu {
namespace {

constexpr int kThreads = DeviceConvolution::kThreads;
constexpr int kBatch = 8;  // Rows that a thread has in flight.

__device__ int own_channel() {
  return (blockIdx.x * kThreads + threadIdx.x) * 4;
}

struct Loaded {
  float4 input;
  float4 gate;
};

// `load` reads a row's input, and `use` takes its convolution. The thread that reads a slot's
// history is also the one that writes it.
template <class Load, class Use>
__device__ void convolve(const DeviceConvolution& job, RowRun run, const Load& load,
                         const Use& use) {
  const int channel = own_channel();
  SlidingConvolution sliding(job, channel);
  const bool is_first = run.rows_before == 0;
  if (is_first) {
    sliding.recall(job, run.slot, run.first_position, channel);
  }
  wait_then_start_next();
  if (is_first && run.rows == 1) {
    const Loaded only = load(run.first_row);
    use(run.first_row, sliding.push(only.input), only.gate);
    *history_of(job, run.slot, run.first_position, channel) = only.input;
    return;
  }
  if (!is_first) {
#pragma unroll
    for (int i = 1 - kTaps; i < 0; ++i) {
      sliding.push(load(run.first_row + i).input);
    }
  }
#pragma unroll 1
  for (int first = 0; first < run.rows; first += kBatch) {
    Loaded rows[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      rows[i] = load(run.first_row + min(first + i, run.rows - 1));
    }
#pragma unroll
    for (int i = 0; i < kBatch && first + i < run.rows; ++i) {
      use(run.first_row + first + i, sliding.push(rows[i].input), rows[i].gate);
    }
  }
  const int end = run.rows + run.rows_after;
  for (int i = max(0, end + 1 - kTaps - run.drafts); is_first && i < end; ++i) {
    *history_of(job, run.slot, run.first_position + i, channel) = load(run.first_row + i).input;
  }
}

__global__ __launch_bounds__(kThreads) void gated_convolution_kernel(
    const __grid_constant__ GatedConvolution job) {
  const int channel = own_channel();
  if (channel >= job.channels) {
    return;
  }
  const auto load = [&](int row) {
    const float* b = projected_row(job, row) + channel;
    return Loaded{load_four(b) * load_four(b + 2 * job.channels), load_four(b + job.channels)};
  };
  convolve(job, job.runs[blockIdx.y], load, [&](int row, float4 sum, float4 gate) {
    store_rounded(job.mixed + row * job.channels + channel, sum * gate);
  });
}

__global__ __launch_bounds__(kThreads) void scan_convolution_kernel(
    const __grid_constant__ ScanConvolution job) {
  const DeviceConvolution& convolution = job.convolution;
  const int channel = own_channel();
  if (channel >= convolution.channels) {
    return;
  }
  const auto load = [&](int row) {
    return Loaded{load_four(projected_row(convolution, row) + job.convolved_column + channel), {}};
  };
  convolve(convolution, job.legs[blockIdx.y], load, [&](int row, float4 sum, float4 /*gate*/) {
    const int at = row * convolution.channels + channel;
    const float4 result = after_convolution(job, channel, sum);
    if (job.rounds) {
      store_rounded(job.convolved + at, result);
    } else {
      *reinterpret_cast<float4*>(job.unrounded + at) = result;
    }
  });
}

}  // namespace

void launch_kernel(Queue& queue, const GatedConvolution& job, const LaunchShape& shape) {
  enqueue(queue, gated_convolution_kernel, shape, job);
}

void launch_kernel(Queue& queue, const ScanConvolution& job, const LaunchShape& shape) {
  enqueue(queue, scan_convolution_kernel, shape, job);
}

}  // namespace moerun::gpu
