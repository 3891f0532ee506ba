// Arithmetic on four neighbouring floats.
#pragma once

#include "backend/gpu/kernels/common/lanes.cuh"

namespace moerun::gpu {

__device__ inline float4 load_four(const float* from) {
  return *reinterpret_cast<const float4*>(from);
}

__device__ inline void store_four(float* to, float4 x) {
  *reinterpret_cast<float4*>(to) = x;
}

__device__ inline void store_rounded(Bf16* to, float4 x) {
  *reinterpret_cast<uint2*>(to) = make_uint2(pack_bf16(x.x, x.y), pack_bf16(x.z, x.w));
}

__device__ inline float4 widen_four(std::uint32_t first_pair, std::uint32_t second_pair) {
  return {low_half(first_pair), high_half(first_pair), low_half(second_pair),
          high_half(second_pair)};
}

__device__ inline float4 operator*(float4 a, float4 b) {
  return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
}

__device__ inline float4 operator*(float4 a, float b) {
  return a * float4{b, b, b, b};
}

__device__ inline float4 operator+(float4 a, float4 b) {
  return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ inline float sum_four(float4 a) {
  return (a.x + a.y) + (a.z + a.w);
}

__device__ inline float add_products(float sum, float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

__device__ inline float4 sigmoid(float4 x) {
  return {sigmoid(x.x), sigmoid(x.y), sigmoid(x.z), sigmoid(x.w)};
}

__device__ inline float4 silu(float4 x) {
  return x * sigmoid(x);
}

}  // namespace moerun::gpu
