// What the kernels that hold a token's row of the stream in a block's registers share.
#pragma once

#include "backend/gpu/kernels/common/fours.cuh"
#include "backend/gpu/kernels/stream/residual.h"

namespace moerun::gpu {

// A thread's part of its block's token.
using Row = float4[kStreamFours];

// Calls `use` with the index of each of the thread's fours, and its column.
template <class Use>
__device__ void for_each_four(const ResidualStream& stream, const Use& use) {
#pragma unroll
  for (int i = 0; i < kStreamFours; ++i) {
    const int column = 4 * (i * blockDim.x + threadIdx.x);
    if (column < stream.stride) {
      use(i, column);
    }
  }
}

template <class T>
__device__ T* own_row(T* rows, const ResidualStream& stream) {
  return rows + static_cast<std::int64_t>(blockIdx.x) * stream.stride;
}

// A norm over the block's token. Its weights are loaded as it is made.
class RowNorm {
 public:
  __device__ RowNorm(const ResidualStream& stream, const DeviceNorm& norm)
      : stream_(stream), norm_(norm) {
    for_each_four(stream, [&](int i, int column) {
      gains_[i] = load_four(norm.gain + column);
      biases_[i] = norm.bias == nullptr ? float4{} : load_four(norm.bias + column);
    });
  }

  __device__ void apply(Row& row) const {
    float sum = 0;
    float squares = 0;
    for_each_four(stream_, [&](int i, int /*column*/) {
      sum += sum_four(row[i]);
      squares += sum_four(row[i] * row[i]);
    });
    const float2 totals = sum_block(float2{sum, squares});
    const float mean = norm_.bias == nullptr ? 0 : __fdividef(totals.x, stream_.width);
    const float variance = __fdividef(totals.y, stream_.width) - mean * mean;
    const float factor = rsqrtf(fabsf(variance) + norm_.epsilon);
    for_each_four(stream_, [&](int i, int /*column*/) {
      const float4 centred = row[i] + float4{-mean, -mean, -mean, -mean};
      row[i] = centred * factor * gains_[i] + biases_[i];
    });
  }

  // Writes the stream's `normed`.
  __device__ void finish(Row& row) const {
    apply(row);
    for_each_four(stream_, [&](int i, int column) {
      store_rounded(own_row(stream_.normed, stream_) + column, row[i]);
    });
  }

 private:
  const ResidualStream& stream_;
  const DeviceNorm& norm_;
  Row gains_;
  Row biases_;
};

__device__ inline float4 widened(float4 part) {
  return part;
}

__device__ inline float4 widened(uint2 part) {
  return widen_four(part.x, part.y);
}

template <class Four>
__device__ float4 add_stored(float4 x, const AddAndNormalize& job, int column, float scale) {
  constexpr int kBatch = 9;  // Parts that a thread has in flight.
  const int count = job.parts.count;
  const int stride = job.stream.stride / 4;
  const Four* parts = reinterpret_cast<const Four*>(job.parts.values) +
                      static_cast<std::int64_t>(blockIdx.x) * count * stride + column / 4;
  const float* weights = job.parts.weights;
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool is_inside = first + i < count;
      const Four part = is_inside ? parts[(first + i) * stride] : Four{};
      const float weight =
          is_inside && weights != nullptr ? weights[blockIdx.x * count + first + i] : 1;
      x = x + widened(part) * (weight * scale);
    }
  }
  return x;
}

// x + scale * the weighted sum of four columns of the token's parts.
__device__ inline float4 add_parts(float4 x, const AddAndNormalize& job, int column, float scale) {
  return job.parts.is_rounded ? add_stored<uint2>(x, job, column, scale)
                              : add_stored<float4>(x, job, column, scale);
}

// Of one of several streams, whose gains lie one after another.
__device__ inline DeviceNorm norm_of_stream(const DeviceNorm& all, int width, int index) {
  return {all.gain + index * width, all.epsilon};
}

}  // namespace moerun::gpu
