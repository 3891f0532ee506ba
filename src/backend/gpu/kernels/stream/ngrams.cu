#include "backend/backend.h"
#include "backend/gpu/kernels/stream/ngrams.h"
#include "backend/gpu/kernels/stream/row.cuh"

namespace moerun::gpu {
namespace {

__global__ void list_ngrams_kernel(const __grid_constant__ ListNgrams job) {
  wait_for_inputs();
  const RowRun run = job.runs[blockIdx.x];
  const auto id_at = [&](int offset) {
    if (offset < -run.rows_before) {
      return run.first_position + offset < 0 ? kBeforeStart : *job.history.at(run, offset);
    }
    const TokenId token = job.rows[run.first_row + offset].token;
    return token == kLastSampled ? job.last_sampled[run.slot] : token;
  };
  const int own = lane_index();
  for (int back = 0; own < run.rows && back < job.length; ++back) {
    job.listed[1 + (run.first_row + own) * job.length + back] = id_at(own - back);
  }
  __syncthreads();
  if (own == 0) {
    job.listed[0] = job.tokens;
    job.history.for_each_kept(run,
                              [&](int offset) { *job.history.at(run, offset) = id_at(offset); });
  }
}

__global__ void bring_ngrams_kernel(const __grid_constant__ BringNgrams job) {
  wait_then_start_next();
  const std::int64_t start = static_cast<std::int64_t>(blockIdx.x) * job.width;
  for (int column = 8 * threadIdx.x; column < job.width; column += 8 * BringNgrams::kThreads) {
    *reinterpret_cast<uint4*>(job.rows + start + column) =
        *reinterpret_cast<const uint4*>(job.found + start + column);
  }
}

// The sigmoid of a match's signed root. A comparison, unlike fmaxf, keeps a NaN.
__device__ float gate_of(float match) {
  constexpr float kLeastMatch = 1e-6F;
  const float size = fabsf(match) < kLeastMatch ? kLeastMatch : fabsf(match);
  return sigmoid(match == 0 ? 0 : copysignf(sqrtf(size), match));
}

__global__ __launch_bounds__(kMaxStreamThreads,
                             1) void gate_ngrams_kernel(const __grid_constant__ GateNgrams job) {
  const ResidualStream& stream = job.stream;
  const int index = blockIdx.y;
  const std::int64_t token = blockIdx.x;
  const std::int64_t start = (token * job.streams.count + index) * stream.width;
  float* const keys = job.projected + token * job.stride + index * stream.width;
  const float* values = job.projected + token * job.stride + job.streams.count * stream.width;
  wait_then_start_next();

  // How well the key matches the stream.
  Row row;
  for_each_four(stream, [&](int i, int column) { row[i] = load_four(keys + column); });
  const DeviceNorm key_norm = norm_of_stream(job.key_norm, stream.width, index);
  RowNorm(stream, key_norm).apply(row);
  float match = 0;
  for_each_four(stream, [&](int i, int column) {
    const uint2 normed = *reinterpret_cast<const uint2*>(job.streams.normed + start + column);
    match = add_products(match, row[i], widened(normed));
  });
  __syncthreads();
  const float gate = gate_of(sum_block(match));

  // The gated value.
  for_each_four(stream, [&](int i, int column) {
    float* const x = job.streams.values + start + column;
    row[i] = load_four(values + column) * gate;
    store_four(x, load_four(x) + row[i] * job.scale);
  });
  __syncthreads();
  const DeviceNorm convolution_norm = norm_of_stream(job.convolution_norm, stream.width, index);
  RowNorm(stream, convolution_norm).apply(row);
  for_each_four(stream, [&](int i, int column) { store_four(keys + column, row[i]); });
}

__global__ void convolve_ngrams_kernel(const __grid_constant__ ConvolveNgrams job) {
  wait_then_start_next();
  const int channels = job.history.width;
  const int channel = 4 * (blockIdx.x * ConvolveNgrams::kThreads + threadIdx.x);
  if (channel >= channels) {
    return;
  }
  const RowRun run = job.runs[blockIdx.y];
  const auto input_at = [&](int offset) {
    return run.first_position + offset < 0
               ? float4{}
               : load_four(job.history.find(run, offset, job.projected, job.stride) + channel);
  };
  const float4 bias = job.bias == nullptr ? float4{} : load_four(job.bias + channel);
#pragma unroll 1
  for (int own = 0; own < run.rows; ++own) {
    float4 sum = bias;
#pragma unroll 4
    for (int tap = 0; tap < job.width; ++tap) {
      sum =
          sum + load_four(job.taps + tap * channels + channel) * input_at(own - tap * job.dilation);
    }
    float* const x = job.streams.values + std::int64_t{run.first_row + own} * channels + channel;
    store_four(x, load_four(x) + silu(sum) * job.scale);
  }
  job.history.for_each_kept(run, [&](int offset) {
    store_four(job.history.at(run, offset) + channel, input_at(offset));
  });
}

}  // namespace

void launch_kernel(Queue& queue, const ListNgrams& job, const LaunchShape& shape) {
  enqueue(queue, list_ngrams_kernel, shape, job);
}

void launch_kernel(Queue& queue, const BringNgrams& job, const LaunchShape& shape) {
  enqueue(queue, bring_ngrams_kernel, shape, job);
}

void launch_kernel(Queue& queue, const GateNgrams& job, const LaunchShape& shape) {
  enqueue(queue, gate_ngrams_kernel, shape, job);
}

void launch_kernel(Queue& queue, const ConvolveNgrams& job, const LaunchShape& shape) {
  enqueue(queue, convolve_ngrams_kernel, shape, job);
}

}  // namespace moerun::gpu
