// Instructions of sm_90 and later, which only the sm90 tier reaches: the copy engine and clusters.
#pragma once

#include "backend/gpu/kernels/common/intrinsics.cuh"

namespace moerun::gpu {

// True in one lane of a warp whose lanes all call it. Unlike after a test of the lane's index,
// ptxas then writes no loop around an instruction that takes one lane at a time.
__device__ inline bool is_elected() {
  int is_one = 0;
  MOERUN_SM90_ASM(
      "{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(is_one));
  return is_one != 0;
}

// Puts this thread's writes to shared memory before what bulk copies and wgmma do there. For
// another thread's, a barrier must follow.
__device__ inline void publish_shared() {
  MOERUN_SM90_ASM("fence.proxy.async.shared::cta;" :: : "memory");
}

// Starts so many in a row. A barrier in shared memory flips its parity once it has had so many
// arrivals, and the bytes that they announced. A new one counts as having flipped from parity 1.
template <int kCount = 1>
__device__ inline void start_barrier(std::uint32_t first, int arrivals = 1) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    MOERUN_SM90_ASM("mbarrier.init.shared.b64 [%0], %1;" ::"r"(first + 8 * i),
                    "r"(arrivals) : "memory");
  }
  publish_shared();
}

__device__ inline void arrive_at(std::uint32_t barrier) {
  MOERUN_SM90_ASM("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// An arrival once this thread's copy_async so far have ended.
__device__ inline void arrive_after_copies(std::uint32_t barrier) {
  MOERUN_SM90_ASM("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

// An arrival that announces what copy_bulk will bring.
__device__ inline void expect_bytes(std::uint32_t barrier, int bytes) {
  MOERUN_SM90_ASM("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier),
                  "r"(bytes) : "memory");
}

// On sm_120 a copy to the cluster's memory compiles to a call into the driver. The block's own
// memory can be named only from CUDA 12.8 on, which those cards need anyway.
#if __CUDA_ARCH__ >= 1000
#define MOERUN_BULK_DESTINATION "shared::cta"
#else
#define MOERUN_BULK_DESTINATION "shared::cluster"
#endif

__device__ inline void copy_bulk(std::uint32_t to, const void* from, int bytes,
                                 std::uint32_t barrier) {
  MOERUN_SM90_ASM("cp.async.bulk." MOERUN_BULK_DESTINATION
                  ".global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                  "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// As copy_async_once, with its own arrival.
__device__ inline void copy_bulk_once(std::uint32_t to, const void* from, int bytes,
                                      std::uint32_t barrier) {
  MOERUN_SM90_ASM(
      "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy, 1.0; "
      "mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2; "
      "cp.async.bulk." MOERUN_BULK_DESTINATION
      ".global.mbarrier::complete_tx::bytes.L2::cache_hint "
      "[%0], [%1], %2, [%3], policy; }" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// Both the address and the size are multiples of 16 bytes.
__device__ inline void prefetch_to_l2(const void* from, int bytes) {
  MOERUN_SM90_ASM("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}

__device__ inline void wait_for_barrier(std::uint32_t barrier, int parity) {
  int has_flipped = 1;
  do {
    MOERUN_SM90_ASM(
        "{ .reg .pred done; mbarrier.try_wait.parity.shared.b64 done, [%1], %2; "
        "selp.b32 %0, 1, 0, done; }" : "=r"(has_flipped) : "r"(barrier),
        "r"(parity) : "memory");
  } while (has_flipped == 0);
}

// All threads of all blocks of a cluster arrive and then wait, as often as they need. The first
// time, which only shows that a block has started, orders no memory.
__device__ inline void join_cluster() {
  MOERUN_SM90_ASM("barrier.cluster.arrive.relaxed;" :: : "memory");
}

__device__ inline void arrive_in_cluster() {
  MOERUN_SM90_ASM("barrier.cluster.arrive;" :: : "memory");
}

__device__ inline void wait_for_cluster() {
  MOERUN_SM90_ASM("barrier.cluster.wait;" :: : "memory");
}

// Writes to an address of shared memory, but in another block of the cluster.
__device__ inline void send_to_block(int block, SharedAddress address, const float (&four)[4]) {
  MOERUN_SM90_ASM(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; "
      "st.shared::cluster.v4.f32 [remote], {%2, %3, %4, %5}; }" ::"r"(address),
      "r"(block), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]) : "memory");
}

}  // namespace moerun::gpu
