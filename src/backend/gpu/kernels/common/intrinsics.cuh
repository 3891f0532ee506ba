// The operations that GPUs spell differently. Each has a plain form, which any GPU runs, and most
// have a faster one for sm_80 and later.
//
// A warp is 32 consecutive threads, whatever the hardware's wave size. Its lanes exchange values
// through these functions alone, so a wave of 64 is simply two warps.
#pragma once

#ifdef __HIP__
#include <hip/hip_runtime.h>
#define __grid_constant__  // NOLINT(bugprone-reserved-identifier): HIP copies no parameters.
#else
#include <cuda_fp16.h>
#endif

#include <cstdint>
#include <type_traits>

#include "backend/gpu/kernels/common/launch.h"
#include "base/numeric.h"

// The portable tier's own files define MOERUN_PORTABLE_KERNELS, so that any card tests these forms.
#if defined(__HIP__) || defined(MOERUN_PORTABLE_KERNELS) || \
    (defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800)
#define MOERUN_PTX 0
#else
#define MOERUN_PTX 1
#endif

#if MOERUN_PTX && __CUDA_ARCH__ >= 900
#define MOERUN_SM90_ASM(...) asm volatile(__VA_ARGS__)
#else
#define MOERUN_SM90_ASM(...)
#endif

namespace moerun::gpu {

__device__ inline int lane_index() {
  return static_cast<int>(threadIdx.x % kWarpLanes);
}

// The block's LaunchShape::shared_bytes. Swizzled operands count on its alignment.
template <class T = std::uint8_t, int kAlignment = 16>
__device__ inline T* dynamic_shared() {
  if constexpr (kAlignment > 16) {
    extern __shared__ __align__(1024) std::uint8_t swizzled_memory[];
    return reinterpret_cast<T*>(swizzled_memory);
  } else {
    extern __shared__ uint4 plain_memory[];
    return reinterpret_cast<T*>(plain_memory);
  }
}

// All lanes of a warp call the functions that exchange values together.
#ifdef __HIP__

template <class T>
__device__ inline T from_lane(T value, int lane) {
  return __shfl(value, lane, kWarpLanes);
}

template <class T>
__device__ inline T from_partner(T value, int differing_bits) {
  return __shfl_xor(value, differing_bits, kWarpLanes);
}

template <class T>
__device__ inline T from_lane_below(T value, int distance) {
  return __shfl_up(value, distance, kWarpLanes);
}

__device__ inline std::uint16_t f16_bits(float value) {
  return __builtin_bit_cast(std::uint16_t, static_cast<_Float16>(value));
}

__device__ inline float f16_value(std::uint16_t bits) {
  return __builtin_bit_cast(_Float16, bits);
}

#else

constexpr unsigned kAllLanes = ~0U;

template <class T>
__device__ inline T from_lane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

template <class T>
__device__ inline T from_partner(T value, int differing_bits) {
  return __shfl_xor_sync(kAllLanes, value, differing_bits);
}

template <class T>
__device__ inline T from_lane_below(T value, int distance) {
  return __shfl_up_sync(kAllLanes, value, distance);
}

__device__ inline std::uint16_t f16_bits(float value) {
  return __half_as_ushort(__float2half(value));
}

__device__ inline float f16_value(std::uint16_t bits) {
  return __half2float(__ushort_as_half(bits));
}

#endif

#if MOERUN_PTX

template <class Integer>
__device__ inline Integer most_of_lanes(Integer value) {
  return __reduce_max_sync(kAllLanes, value);
}

template <class Integer>
__device__ inline Integer least_of_lanes(Integer value) {
  return __reduce_min_sync(kAllLanes, value);
}

__device__ inline int count_lanes(bool counts) {
  return __popc(__ballot_sync(kAllLanes, counts));
}

__device__ inline void gather_lanes() {
  __syncwarp();
}

// Of an 8 by 8 matrix of bf16, in which lane 4g + t holds columns 2t and 2t + 1 of row g.
__device__ inline std::uint32_t transpose_matrix(std::uint32_t pair) {
  std::uint32_t out = 0;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out) : "r"(pair));
  return out;
}

__device__ inline float fast_exp2(float x) {
  float out = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(out) : "f"(x));
  return out;
}

__device__ inline float fast_reciprocal(float x) {
  float out = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(out) : "f"(x));
  return out;
}

__device__ inline std::uint32_t pack_bf16(float low, float high) {
  std::uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// For what is touched once a step, and should not push other data out of the caches.
__device__ inline float4 load_once(const float4* from) {
  return __ldcs(from);
}

__device__ inline void store_once(float4* to, float4 value) {
  asm("st.global.cs.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(value.x), "f"(value.y),
      "f"(value.z), "f"(value.w)
      : "memory");
}

// For a load that must wait for others, and would then go to L2.
__device__ inline void bring_near(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

// With no branch, so that the compiler can interleave the work for many such stores.
__device__ inline void store_if(bool stores, std::uint32_t* to, std::uint32_t value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.b32 [%1], %2; }" ::"r"(int{stores}),
      "l"(to), "r"(value));
}

__device__ inline void store_if(bool stores, float2* to, float2 value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.f32 [%1], {%2, %3}; }" ::"r"(
                   int{stores}),
               "l"(to), "f"(value.x), "f"(value.y));
}

using SharedAddress = std::uint32_t;

__device__ inline SharedAddress shared_address(const void* pointer) {
  return static_cast<SharedAddress>(__cvta_generic_to_shared(pointer));
}

template <class T>
__device__ inline T* in_shared(SharedAddress address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Returns the value from a register. Left to itself, the compiler computes an address where it is
// used, which is after the wait and in the chain that every token waits for.
template <class T>
__device__ inline T computed_now(T value) {
  if constexpr (std::is_pointer_v<T>) {
    return static_cast<T>(__cvta_global_to_generic(computed_now(__cvta_generic_to_global(value))));
  } else {
    return from_lane(value, lane_index());
  }
}

#else

template <class Integer, class Combine>
__device__ inline Integer combine_lanes(Integer value, const Combine& combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    value = combine(value, from_partner(value, distance));
  }
  return value;
}

template <class Integer>
__device__ inline Integer most_of_lanes(Integer value) {
  return combine_lanes(value, [](Integer a, Integer b) { return a > b ? a : b; });
}

template <class Integer>
__device__ inline Integer least_of_lanes(Integer value) {
  return combine_lanes(value, [](Integer a, Integer b) { return a < b ? a : b; });
}

__device__ inline int count_lanes(bool counts) {
  return combine_lanes(counts ? 1 : 0, [](int a, int b) { return a + b; });
}

// Only a cluster's barrier needs it.
__device__ inline void gather_lanes() {}

__device__ inline std::uint32_t transpose_matrix(std::uint32_t pair) {
  const int source = lane_index() % 4 * 8 + lane_index() / 8;
  const int shift = lane_index() / 4 % 2 * 16;
  return (from_lane(pair, source) >> shift & 0xffff) | from_lane(pair, source + 4) >> shift << 16;
}

__device__ inline float fast_exp2(float x) {
  return exp2f(x);
}

__device__ inline float fast_reciprocal(float x) {
  return __fdividef(1, x);
}

__device__ inline std::uint32_t pack_bf16(float low, float high) {
  return to_bf16(low) | static_cast<std::uint32_t>(to_bf16(high)) << 16;
}

__device__ inline float4 load_once(const float4* from) {
  return *from;
}

__device__ inline void store_once(float4* to, float4 value) {
  *to = value;
}

__device__ inline void bring_near(const void* /*address*/) {}

template <class T>
__device__ inline void store_if(bool stores, T* to, T value) {
  if (stores) {
    *to = value;
  }
}

using SharedAddress = void*;

__device__ inline SharedAddress shared_address(void* pointer) {
  return pointer;
}

template <class T>
__device__ inline T* in_shared(SharedAddress address) {
  return static_cast<T*>(address);
}

template <class T>
__device__ inline T computed_now(T value) {
  return value;
}

#endif

// Dependent launch. A kernel starts once every block of the one ahead has called
// start_next_kernel, and wait_for_inputs returns once that one has ended. Before its wait a kernel
// may read weights and what earlier steps wrote. It may read an earlier kernel's output only if a
// kernel between the two calls start_next_kernel after its own wait. Activations are never
// `__restrict__` or loaded non-coherently, which would let a load move ahead of the wait.
__device__ inline void start_next_kernel() {
  MOERUN_SM90_ASM("griddepcontrol.launch_dependents;" :: : "memory");
}

__device__ inline void wait_for_inputs() {
  MOERUN_SM90_ASM("griddepcontrol.wait;" :: : "memory");
}

// Lets a bulk copy read what this thread has written to device memory. A barrier must follow.
__device__ inline void publish_to_bulk_copies() {
  MOERUN_SM90_ASM("fence.proxy.async.global;" :: : "memory");
}

__device__ inline void wait_then_start_next() {
  wait_for_inputs();
  start_next_kernel();
}

}  // namespace moerun::gpu
