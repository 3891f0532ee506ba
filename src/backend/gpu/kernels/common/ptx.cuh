// The instructions of sm_80 that CUDA C++ has no spelling for.
#pragma once

#include "backend/gpu/kernels/common/lanes.cuh"

namespace moerun::gpu {

// Starts a copy of 16 bytes into shared memory, or of zeros if not `valid`.
__device__ inline void copy_async(std::uint32_t to, const void* from, bool valid = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
}

// Likewise, of the 16 bytes of that index, with no branch and one instruction for the address.
__device__ inline void copy_vector_if(bool copies, std::uint32_t to, const void* vectors,
                                      unsigned index) {
  asm volatile(
      "{ .reg .pred p; .reg .b64 at; setp.ne.b32 p, %0, 0; mad.wide.u32 at, %3, 16, %2; "
      "@p cp.async.cg.shared.global [%1], [at], 16; }" ::"r"(int{copies}),
      "r"(to), "l"(vectors), "r"(index)
      : "memory");
}

// For weights that are read once, and so should leave L2 before activations, the cache and kernels'
// arguments do.
__device__ inline std::uint64_t policy_of_once() {
  std::uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

template <int kAt, int kEnd>
__device__ inline void copy_vectors_from(std::uint32_t to, const void* from, int bytes,
                                         std::uint64_t policy) {
  if constexpr (kAt < kEnd) {
    asm volatile(
        "{ .reg .pred p; setp.gt.s32 p, %3, %4; "
        "@p cp.async.cg.shared.global.L2::cache_hint [%0 + %4], [%1 + %4], 16, %2; }" ::"r"(to),
        "l"(from), "l"(policy), "r"(bytes), "n"(kAt)
        : "memory");
    copy_vectors_from<kAt + kWarpLanes * 16, kEnd>(to, from, bytes, policy);
  }
}

// By a warp: a run of up to kMostBytes of such weights.
template <int kMostBytes>
__device__ inline void copy_async_once(std::uint32_t to, const std::uint8_t* from, int bytes) {
  // ptxas 13.0 makes an illegal instruction of a copy with a policy, if it can split a uniform
  // register off the destination. It cannot see through a shuffle.
  const int own = lane_index() * 16;
  copy_vectors_from<0, kMostBytes>(computed_now(to + own), from + own, bytes - own,
                                   policy_of_once());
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

// From L2. Given a branch or a sum to see, the compiler would compute each address anew, where a
// constant `offset` costs no instruction.
#define MOERUN_LOAD_IF(type_and_targets, ...)                                    \
  asm volatile(                                                                  \
      "{ .reg .pred p; .reg .b64 at; setp.ne.b32 p, %0, 0; add.s64 at, %1, %2; " \
      "@p ld.global.cg." type_and_targets ", [at]; }"                            \
      : "+r"(flag), "+l"(from), "+l"(offset), __VA_ARGS__)

template <class Words>
__device__ inline void load_if(bool loads, const void* from, std::int64_t offset, Words& to) {
  int flag = loads;
  if constexpr (sizeof(Words) == 4) {
    MOERUN_LOAD_IF("b32 %3", "+r"(to));
  } else if constexpr (sizeof(Words) == 8) {
    MOERUN_LOAD_IF("v2.b32 {%3, %4}", "+r"(to.x), "+r"(to.y));
  } else {
    MOERUN_LOAD_IF("v4.b32 {%3, %4, %5, %6}", "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w));
  }
}

#undef MOERUN_LOAD_IF

// Whether any lane of the warp says so.
__device__ inline bool any_lane(bool says) {
  return __any_sync(kAllLanes, says) != 0;
}

// Barriers 1 to 15 join so many of a block's threads. Some of those may arrive without waiting.
__device__ inline void meet_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void pass_by(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// sums[16, 8] += a[16, 16] b[16, 8], with f32 sums.
template <class Number = Bf16>
__device__ inline void mma(float* sums, const std::uint32_t (&a)[4], std::uint32_t b0,
                           std::uint32_t b1) {
  if constexpr (std::is_same_v<Number, F16>) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  } else {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
  }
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

}  // namespace moerun::gpu
