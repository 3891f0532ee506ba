// The instructions that CUDA C++ has no spelling for, and small sums over a warp.
#pragma once

#include <cuda_bf16.h>

#include <cstdint>
#include <type_traits>

#include "backend/gpu/kernels/packed_matrix.h"

namespace moerun::gpu {

constexpr int kWarpLanes = 32;
constexpr unsigned kAllLanes = ~0U;
constexpr float kLog2E = 1.4426950408889634F;

__device__ inline int lane_index() {
  return static_cast<int>(threadIdx.x % kWarpLanes);
}

// All lanes call this together: the shuffle tells the compiler that they get the same value.
__device__ inline int warp_index() {
  return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / kWarpLanes), 0);
}

// Dependent launch. A kernel starts once every block of the one ahead has called
// start_next_kernel, and wait_for_inputs returns once that one has ended. Before its wait a kernel
// may read weights and what earlier steps wrote. It may read an earlier kernel's output only if a
// kernel between the two calls start_next_kernel after its own wait. Activations are never
// `__restrict__` or loaded non-coherently, which would let a load move ahead of the wait.
__device__ inline void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ inline void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void wait_then_start_next() {
  wait_for_inputs();
  start_next_kernel();
}

__device__ inline std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// Returns the value from a register. Left to itself, the compiler computes an address where it is
// used, which is after the wait and in the chain that every token waits for.
template <class T>
__device__ inline T computed_now(T value) {
  if constexpr (std::is_pointer_v<T>) {
    return static_cast<T>(__cvta_global_to_generic(computed_now(__cvta_generic_to_global(value))));
  } else {
    return __shfl_sync(kAllLanes, value, lane_index());
  }
}

template <class T>
__device__ inline T* in_shared(std::uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// Starts a copy of 16 bytes into shared memory, or of zeros if not `valid`.
__device__ inline void copy_async(std::uint32_t to, const void* from, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

// For what the other blocks of an SM read too.
__device__ inline void copy_async_through_l1(std::uint32_t to, const void* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
}

__device__ inline void commit_copies() {
  asm volatile("cp.async.commit_group;" ::: "memory");
}

// Waits for all of this thread's groups of copies but the last kPending.
template <int kPending>
__device__ inline void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Where 16-byte vector `vector` of a row of 128 bytes lies, so that eight rows of one column fall
// in different banks. This is also wgmma's 128-byte swizzle.
__device__ inline int swizzled_offset(int row, int vector) {
  return row * 128 + ((vector ^ (row % 8)) * 16);
}

// sums[16, 8] += a[16, 16] b[16, 8], in bf16 with f32 sums.
__device__ inline void mma(float* sums, const std::uint32_t (&a)[4], std::uint32_t b0,
                           std::uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Four 8 by 8 matrices. Lanes 8i to 8i + 7 give the addresses of matrix i's rows.
__device__ inline void load_matrices(std::uint32_t (&out)[4], std::uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}

__device__ inline void load_matrices_transposed(std::uint32_t (&out)[4], std::uint32_t row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(out[0]), "=r"(out[1]), "=r"(out[2]), "=r"(out[3])
               : "r"(row)
               : "memory");
}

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

__device__ inline float sigmoid(float x) {
  return __fdividef(1, 1 + fast_exp2(-kLog2E * x));
}

__device__ inline float silu(float x) {
  return x * sigmoid(x);
}

__device__ inline std::uint32_t pack_bf16(float low, float high) {
  std::uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ inline Bf16 round_to_bf16(float value) {
  return static_cast<Bf16>(pack_bf16(value, 0));
}

__device__ inline float low_half(std::uint32_t pair) {
  return __uint_as_float(pair << 16);
}

__device__ inline float high_half(std::uint32_t pair) {
  return __uint_as_float(pair & 0xffff0000U);
}

// An unsigned integer that orders as the float does, with both zeros alike.
__device__ inline std::uint32_t order_key(float value) {
  const std::uint32_t bits = __float_as_uint(value + 0.0F);
  return (bits & 0x80000000U) != 0 ? ~bits : bits | 0x80000000U;
}

__device__ inline float value_of_key(std::uint32_t key) {
  return __uint_as_float((key & 0x80000000U) != 0 ? key & 0x7fffffffU : ~key);
}

// Over the lanes whose indices differ only in the bits from kFirst up to, but not including, kEnd.
template <int kFirst = 1, int kEnd = kWarpLanes>
__device__ inline float sum_lanes(float value) {
#pragma unroll
  for (int distance = kFirst; distance < kEnd; distance *= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

template <int kFirst = 1, int kEnd = kWarpLanes>
__device__ inline float max_lanes(float value) {
#pragma unroll
  for (int distance = kFirst; distance < kEnd; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

// The sum over this lane and those below it.
template <class T>
__device__ inline T sum_through_lane(T value) {
#pragma unroll
  for (int distance = 1; distance < kWarpLanes; distance *= 2) {
    const T before = __shfl_up_sync(kAllLanes, value, distance);
    value += lane_index() >= distance ? before : 0;
  }
  return value;
}

// Two sums over a block of any number of whole warps. A kernel calls it once.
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
