#pragma once

#include "backend/gpu/kernels/common/lanes.cuh"

namespace moerun::gpu {

// Of 16 bytes, that a thread has in flight. A read of the host's memory takes microseconds.
constexpr int kCopiedVectors = 4;

// By so many threads, of which this is one. `bytes` is a multiple of 16.
__device__ inline void copy_together(std::uint8_t* to, const std::uint8_t* from, int bytes,
                                     int thread, int threads) {
  const int vectors = bytes / 16;
#pragma unroll 1
  for (int first = thread; first < vectors; first += kCopiedVectors * threads) {
    float4 loaded[kCopiedVectors];
#pragma unroll
    for (int i = 0; i < kCopiedVectors; ++i) {
      if (first + i * threads < vectors) {
        loaded[i] = load_once(reinterpret_cast<const float4*>(from) + first + i * threads);
      }
    }
#pragma unroll
    for (int i = 0; i < kCopiedVectors; ++i) {
      if (first + i * threads < vectors) {
        reinterpret_cast<float4*>(to)[first + i * threads] = loaded[i];
      }
    }
  }
}

}  // namespace moerun::gpu
