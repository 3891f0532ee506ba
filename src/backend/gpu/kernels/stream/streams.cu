#include "backend/gpu/kernels/stream/row.cuh"
#include "backend/gpu/kernels/stream/streams.h"

namespace moerun::gpu {
namespace {

__device__ std::int64_t start_of(const Streams& streams, int width, int index) {
  return (static_cast<std::int64_t>(blockIdx.x) * streams.count + index) * width;
}

__device__ float4 load_rounded(const Bf16* from) {
  return widened(*reinterpret_cast<const uint2*>(from));
}

__global__ __launch_bounds__(kMaxStreamThreads, 1) void spread_result_kernel(
    const __grid_constant__ SpreadResult job) {
  using Way = SpreadResult::Way;
  const ResidualStream& stream = job.stream;
  const Streams& streams = job.streams;
  wait_then_start_next();
  Row result = {};
  if (job.way != Way::unused) {
    for_each_four(stream, [&](int i, int column) {
      const float4 added = load_four(own_row(stream.values, stream) + column);
      result[i] = add_parts(added, job, column, job.scale);
    });
  }
#pragma unroll 1
  for (int index = blockIdx.y; index < streams.count; index += gridDim.y) {
    const std::int64_t start = start_of(streams, stream.width, index);
    const DeviceNorm own_norm = norm_of_stream(job.norm, stream.width, index);
    const RowNorm norm(stream, own_norm);
    const float weight = job.way == Way::injected
                             ? 2 * sigmoid(streams.injections[blockIdx.x * kMaxStreams + index])
                             : 1;
    Row x;
    for_each_four(stream, [&](int i, int column) {
      float* const at = streams.values + start + column;
      x[i] = result[i] * weight + (job.way == Way::copied ? float4{} : load_four(at));
      store_four(at, x[i]);
    });
    norm.apply(x);
    for_each_four(stream,
                  [&](int i, int column) { store_rounded(streams.normed + start + column, x[i]); });
    __syncthreads();  // The next norm sums in the same memory.
  }
}

__global__ __launch_bounds__(kMaxStreamThreads,
                             1) void mix_streams_kernel(const __grid_constant__ MixStreams job) {
  const ResidualStream& stream = job.stream;
  start_next_kernel();
  wait_for_inputs();
  for_each_four(stream, [&](int /*i*/, int column) {
    float4 mixed = {};
#pragma unroll 4
    for (int index = 0; index < job.streams.count; ++index) {
      const std::int64_t at = start_of(job.streams, stream.width, index) + column;
      mixed = mixed + load_rounded(job.shares + at) * load_rounded(job.streams.normed + at);
    }
    store_rounded(own_row(stream.normed, stream) + column, mixed);
    store_four(own_row(stream.values, stream) + column, {});
  });
}

}  // namespace

void launch_kernel(Queue& queue, const SpreadResult& job, const LaunchShape& shape) {
  enqueue(queue, spread_result_kernel, shape, job);
}

void launch_kernel(Queue& queue, const MixStreams& job, const LaunchShape& shape) {
  enqueue(queue, mix_streams_kernel, shape, job);
}

}  // namespace moerun::gpu
