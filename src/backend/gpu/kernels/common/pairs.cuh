// Arithmetic on the two numbers of a word, for the tensor tiers. They are bf16 unless named f16.
#pragma once

#include "backend/gpu/kernels/common/intrinsics.cuh"

#if MOERUN_PTX
#include <cuda_bf16.h>

namespace moerun::gpu {

__device__ inline __nv_bfloat162 as_bf16_pair(std::uint32_t bits) {
  return *reinterpret_cast<const __nv_bfloat162*>(&bits);
}

__device__ inline std::uint32_t bits_of_pair(__nv_bfloat162 pair) {
  return *reinterpret_cast<const std::uint32_t*>(&pair);
}

// Of a number that bf16 holds exactly.
__device__ inline std::uint32_t constant_pair(float value) {
  return (__float_as_uint(value) >> 16) * 0x00010001U;
}

// The instruction that reads the result does this for nothing.
__device__ inline std::uint32_t repeat_half(std::uint32_t pair, int half) {
  return bits_of_pair(half == 0 ? __low2bfloat162(as_bf16_pair(pair))
                                : __high2bfloat162(as_bf16_pair(pair)));
}

__device__ inline std::uint32_t add_pairs(std::uint32_t a, std::uint32_t b) {
  return bits_of_pair(__hadd2(as_bf16_pair(a), as_bf16_pair(b)));
}

__device__ inline std::uint32_t multiply_pairs(std::uint32_t a, std::uint32_t b) {
  return bits_of_pair(__hmul2(as_bf16_pair(a), as_bf16_pair(b)));
}

__device__ inline std::uint32_t multiply_add_pairs(std::uint32_t a, std::uint32_t b,
                                                   std::uint32_t c) {
  return bits_of_pair(__hfma2(as_bf16_pair(a), as_bf16_pair(b), as_bf16_pair(c)));
}

// (a + b) * c
__device__ inline std::uint32_t add_multiply_f16_pairs(std::uint32_t a, std::uint32_t b,
                                                       std::uint32_t c) {
  const auto pair = [](std::uint32_t bits) { return *reinterpret_cast<const __half2*>(&bits); };
  const __half2 result = __hmul2(__hadd2(pair(a), pair(b)), pair(c));
  return *reinterpret_cast<const std::uint32_t*>(&result);
}

}  // namespace moerun::gpu
#endif
