// Small arithmetic, and sums over a warp or a block.
#pragma once

#include "backend/gpu/kernels/common/intrinsics.cuh"
#include "backend/gpu/kernels/formats/packed_matrix.h"

namespace moerun::gpu {

constexpr float kLog2E = 1.4426950408889634F;

// All lanes call this together: the shuffle tells the compiler that they get the same value.
__device__ inline int warp_index() {
  return from_lane(static_cast<int>(threadIdx.x / kWarpLanes), 0);
}

__device__ inline float sigmoid(float x) {
  return fast_reciprocal(1 + fast_exp2(-kLog2E * x));
}

__device__ inline float silu(float x) {
  return x * sigmoid(x);
}

__device__ inline Bf16 round_to_bf16(float value) {
  return static_cast<Bf16>(pack_bf16(value, 0));
}

// Code that takes either kind of 16-bit number takes this or Bf16.
enum class F16 : std::uint16_t {};

template <class Number>
__device__ inline Number round_to(float value) {
  return static_cast<Number>(std::is_same_v<Number, F16> ? f16_bits(value) : round_to_bf16(value));
}

__device__ inline float value_of(float number) {
  return number;
}

__device__ inline float value_of(Bf16 number) {
  return from_bf16(number);
}

__device__ inline float value_of(F16 number) {
  return f16_value(static_cast<std::uint16_t>(number));
}

__device__ inline float low_half(std::uint32_t pair) {
  return __uint_as_float(pair << 16);
}

__device__ inline float high_half(std::uint32_t pair) {
  return __uint_as_float(pair & 0xffff0000U);
}

// Where 16-byte vector `vector` of a row of 128 bytes lies, so that eight rows of one column fall
// in different banks. This is also wgmma's 128-byte swizzle.
__device__ inline int swizzled_offset(int row, int vector) {
  return row * 128 + ((vector ^ (row & 7)) * 16);
}

// An unsigned integer that orders as the float does, with both zeros alike.
__device__ inline std::uint32_t order_key(float value) {
  const std::uint32_t bits = __float_as_uint(value + 0.0F);
  return bits ^ (static_cast<std::uint32_t>(static_cast<int>(bits) >> 31) | 0x80000000U);
}

__device__ inline float value_of_key(std::uint32_t key) {
  return __uint_as_float((key & 0x80000000U) != 0 ? key & 0x7fffffffU : ~key);
}

// Over the lanes whose indices differ only in the bits from kFirst up to, but not including, kEnd.
template <int kFirst = 1, int kEnd = kWarpLanes>
__device__ inline float sum_lanes(float value) {
#pragma unroll
  for (int distance = kFirst; distance < kEnd; distance *= 2) {
    value += from_partner(value, distance);
  }
  return value;
}

template <int kFirst = 1, int kEnd = kWarpLanes>
__device__ inline float max_lanes(float value) {
#pragma unroll
  for (int distance = kFirst; distance < kEnd; distance *= 2) {
    value = fmaxf(value, from_partner(value, distance));
  }
  return value;
}

// The sum over this lane and those below it.
template <class T>
__device__ inline T sum_through_lane(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const T before = from_lane_below(value, distance);
    value += lane_index() >= distance ? before : 0;
  }
  return value;
}

// Two sums over a block of any number of whole warps. A barrier must separate two calls.
__device__ inline float2 sum_block(float2 values) {
  __shared__ float2 warp_sums[kWarpLanes];
  values = {sum_lanes(values.x), sum_lanes(values.y)};
  if (lane_index() == 0) {
    warp_sums[threadIdx.x / kWarpLanes] = values;
  }
  __syncthreads();
  values = lane_index() * kWarpLanes < blockDim.x ? warp_sums[lane_index()] : float2{};
  return {sum_lanes(values.x), sum_lanes(values.y)};
}

__device__ inline float sum_block(float value) {
  return sum_block(float2{value, 0}).x;
}

// True in the last of `blocks` blocks to call it, which then sees what the others wrote before
// their calls. All threads of a block call it. The counter ends as it began, at zero.
__device__ inline bool is_last_block(unsigned* counter, int blocks) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    __threadfence();
    last = atomicInc(counter, blocks - 1) == blocks - 1;
    __threadfence();
  }
  return __syncthreads_or(static_cast<int>(last)) != 0;
}

}  // namespace moerun::gpu
