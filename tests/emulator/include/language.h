// CUDA C++'s keywords, types and built-in functions. Every emulated kernel's file starts with it.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <type_traits>
#include <utility>

#include "emulator.h"

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Each block of a cluster runs on a thread of its own.
#define __shared__ thread_local

template <class T>
struct alignas(2 * sizeof(T)) Two {
  T x, y;
};

template <class T>
struct alignas(4 * sizeof(T)) Four {
  T x, y, z, w;
};

using float2 = Two<float>;
using uint2 = Two<unsigned>;
using float4 = Four<float>;
using uint4 = Four<unsigned>;
using std::isfinite;

inline uint2 make_uint2(unsigned x, unsigned y) {
  return {x, y};
}
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) {
  return {x, y, z, w};
}

template <class A, class B>
auto min(A a, B b) {
  return std::min<std::common_type_t<A, B>>(a, b);
}
template <class A, class B>
auto max(A a, B b) {
  return std::max<std::common_type_t<A, B>>(a, b);
}

#define __expf expf
#define __logf logf
#define __popc __builtin_popcount
#define __ffs __builtin_ffs
inline float rsqrtf(float x) {
  return 1 / std::sqrt(x);
}
inline float __fdividef(float x, float y) {
  return x / y;
}
inline float __uint_as_float(unsigned bits) {
  return std::bit_cast<float>(bits);
}
inline unsigned __float_as_uint(float value) {
  return std::bit_cast<unsigned>(value);
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, int by) {
  return (std::uint64_t{high} << 32 | low) << by >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, int by) {
  return (std::uint64_t{high} << 32 | low) >> by;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  unsigned out = 0;
  for (int i = 0; i < 4; ++i) {
    out |= ((std::uint64_t{high} << 32 | low) >> 8 * (choices >> 4 * i & 7) & 255) << 8 * i;
  }
  return out;
}

template <class T>
T __ldcg(const T* from) {
  return *from;
}
template <class T>
T __ldg(const T* from) {
  return *from;
}

inline void __threadfence() {}
inline void __syncthreads() {
  emulator::meet(0, 0);
}
inline int __syncthreads_count(int vote) {
  return emulator::meet(0, 0, vote != 0);
}
inline int __syncthreads_or(int vote) {
  return __syncthreads_count(vote);
}
inline void __syncwarp() {
  emulator::exchange({});
}

template <class T>
T __shfl_sync(unsigned /*lanes*/, T value, int lane) {
  emulator::Gift own;
  std::memcpy(&own, &value, sizeof value);
  std::memcpy(&value, emulator::exchange(own) + (lane & 31), sizeof value);
  return value;
}
template <class T>
T __shfl_xor_sync(unsigned lanes, T value, int bits) {
  return __shfl_sync(lanes, value, threadIdx.x ^ bits);
}
template <class T>
T __shfl_up_sync(unsigned lanes, T value, unsigned distance) {
  return __shfl_sync(lanes, value, threadIdx.x - (threadIdx.x % 32 >= distance ? distance : 0));
}

template <class T>
T atomicExch(T* at, std::type_identity_t<T> value) {
  return std::exchange(*at, value);
}
template <class T>
T atomicAdd(T* at, std::type_identity_t<T> value) {
  return atomicExch(at, *at + value);
}
template <class T>
T atomicMax(T* at, std::type_identity_t<T> value) {
  return atomicExch(at, max(*at, value));
}
template <class T>
T atomicMin(T* at, std::type_identity_t<T> value) {
  return atomicExch(at, min(*at, value));
}
inline unsigned atomicInc(unsigned* at, unsigned last) {
  return atomicExch(at, *at >= last ? 0 : *at + 1);
}
