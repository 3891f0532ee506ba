// Hopper's asynchronous products. Four warps multiply 64 rows, 16 each, from their registers by
// one operand in shared memory. Both the A operand and the sums are laid out as mma.sync's are.
#pragma once

#include "backend/gpu/kernels/common/ptx.cuh"

namespace moerun::gpu {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kCompilesWgmma = true;
#else
constexpr bool kCompilesWgmma = false;
#endif

constexpr int kSwizzleBytes = 1024;  // Eight rows of 128 bytes; an operand is aligned to it.

// Describes rows of 128 bytes, laid out by swizzled_offset. A transposed operand wider than 64
// continues `block_bytes` on.
__device__ inline std::uint64_t swizzled_operand(std::uint32_t address, int block_bytes = 16) {
  constexpr std::uint64_t kSwizzle128 = 1ULL << 62;
  return kSwizzle128 | static_cast<std::uint64_t>(kSwizzleBytes / 16) << 32 |
         static_cast<std::uint64_t>(block_bytes / 16) << 16 | address / 16;
}

// Lets wgmma see what this thread has copied to shared memory. A barrier must follow.
__device__ inline void publish_to_wgmma() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Comes between writing an operand's registers and the wgmma that reads them.
__device__ inline void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ inline void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of these registers across a fence or a wait.
template <int kCount>
__device__ inline void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) {
    asm volatile("" : "+f"(sum)::"memory");
  }
}

template <int kCount>
__device__ inline void pin(std::uint32_t (&operand)[kCount]) {
#pragma unroll
  for (std::uint32_t& pair : operand) {
    asm volatile("" : "+r"(pair)::"memory");
  }
}

#define MOERUN_EIGHT_SUMS(i)                                                    \
  "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3]), \
      "+f"(sums[(i) + 4]), "+f"(sums[(i) + 5]), "+f"(sums[(i) + 6]), "+f"(sums[(i) + 7])

// sums[64, kTokens] += a[64, 16] b[16, kTokens]. Shared memory holds b as [kTokens, 16], or as it
// is written here if kTransposed.
template <int kTokens, bool kTransposed = false>
__device__ inline void wgmma(float (&sums)[kTokens / 2], const std::uint32_t (&a)[4],
                             std::uint64_t b) {
  if constexpr (kTokens == 32) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
        "{%16, %17, %18, %19}, %20, 1, 1, 1, %21;"
        : MOERUN_EIGHT_SUMS(0), MOERUN_EIGHT_SUMS(8)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kTransposed}));
  } else if constexpr (kTokens == 64) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, "
        "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
        "{%32, %33, %34, %35}, %36, 1, 1, 1, %37;"
        : MOERUN_EIGHT_SUMS(0), MOERUN_EIGHT_SUMS(8), MOERUN_EIGHT_SUMS(16), MOERUN_EIGHT_SUMS(24)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kTransposed}));
  } else if constexpr (kTokens == 128) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 "
        "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, "
        "%18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34,"
        " %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, "
        "%51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, "
        "{%64, %65, %66, %67}, %68, 1, 1, 1, %69;"
        : MOERUN_EIGHT_SUMS(0), MOERUN_EIGHT_SUMS(8), MOERUN_EIGHT_SUMS(16), MOERUN_EIGHT_SUMS(24),
          MOERUN_EIGHT_SUMS(32), MOERUN_EIGHT_SUMS(40), MOERUN_EIGHT_SUMS(48), MOERUN_EIGHT_SUMS(56)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kTransposed}));
  } else {
    static_assert(kTokens == 32, "no instruction of this width is listed");
  }
}

#undef MOERUN_EIGHT_SUMS

}  // namespace moerun::gpu
