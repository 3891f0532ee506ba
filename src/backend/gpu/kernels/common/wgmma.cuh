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
  for (int i = 0; i < kCount; ++i) {  // NOLINT(modernize-loop-convert): nvcc would not unroll it.
    asm volatile("" : "+f"(sums[i])::"memory");
  }
}

template <int kCount>
__device__ inline void pin(std::uint32_t (&operand)[kCount]) {
#pragma unroll
  for (std::uint32_t& pair : operand) {
    asm volatile("" : "+r"(pair)::"memory");
  }
}

// Four warps change their registers together, to so many for each thread.
template <int kCount>
__device__ inline void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ inline void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// The sums of an instruction of each width, as its text and as its operands.
#define MOERUN_TEXT_32             \
  "%0, %1, %2, %3, %4, %5, %6, %7" \
  ", %8, %9, %10, %11, %12, %13, %14, %15"
#define MOERUN_TEXT_64                       \
  MOERUN_TEXT_32                             \
  ", %16, %17, %18, %19, %20, %21, %22, %23" \
  ", %24, %25, %26, %27, %28, %29, %30, %31"
#define MOERUN_TEXT_80 MOERUN_TEXT_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define MOERUN_TEXT_96 MOERUN_TEXT_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define MOERUN_TEXT_112 MOERUN_TEXT_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define MOERUN_TEXT_128 MOERUN_TEXT_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define MOERUN_TEXT_256                              \
  MOERUN_TEXT_128                                    \
  ", %64, %65, %66, %67, %68, %69, %70, %71"         \
  ", %72, %73, %74, %75, %76, %77, %78, %79"         \
  ", %80, %81, %82, %83, %84, %85, %86, %87"         \
  ", %88, %89, %90, %91, %92, %93, %94, %95"         \
  ", %96, %97, %98, %99, %100, %101, %102, %103"     \
  ", %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119" \
  ", %120, %121, %122, %123, %124, %125, %126, %127"
#define MOERUN_SUMS(i)                                                          \
  "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3]), \
      "+f"(sums[(i) + 4]), "+f"(sums[(i) + 5]), "+f"(sums[(i) + 6]), "+f"(sums[(i) + 7])
#define MOERUN_SUMS_32 MOERUN_SUMS(0), MOERUN_SUMS(8)
#define MOERUN_SUMS_64 MOERUN_SUMS_32, MOERUN_SUMS(16), MOERUN_SUMS(24)
#define MOERUN_SUMS_80 MOERUN_SUMS_64, MOERUN_SUMS(32)
#define MOERUN_SUMS_96 MOERUN_SUMS_80, MOERUN_SUMS(40)
#define MOERUN_SUMS_112 MOERUN_SUMS_96, MOERUN_SUMS(48)
#define MOERUN_SUMS_128 MOERUN_SUMS_112, MOERUN_SUMS(56)
#define MOERUN_SUMS_256                                                                \
  MOERUN_SUMS_128, MOERUN_SUMS(64), MOERUN_SUMS(72), MOERUN_SUMS(80), MOERUN_SUMS(88), \
      MOERUN_SUMS(96), MOERUN_SUMS(104), MOERUN_SUMS(112), MOERUN_SUMS(120)
#define MOERUN_WGMMA(width, rest, ...)                                  \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #width               \
               "k16.f32.bf16.bf16 {" MOERUN_TEXT_##width "}, " rest ";" \
               : MOERUN_SUMS_##width                                    \
               : __VA_ARGS__)
#define MOERUN_HELD_OPERANDS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kTransposed})

// sums[64, kWidth] += a[64, 16] b[16, kWidth]. Shared memory holds b as [kWidth, 16], or as it is
// written here if kTransposed.
template <int kWidth, bool kTransposed = false>
__device__ inline void wgmma(float (&sums)[kWidth / 2], const std::uint32_t (&a)[4],
                             std::uint64_t b) {
  if constexpr (kWidth == 32) {
    MOERUN_WGMMA(32, "{%16, %17, %18, %19}, %20, 1, 1, 1, %21", MOERUN_HELD_OPERANDS);
  } else if constexpr (kWidth == 64) {
    MOERUN_WGMMA(64, "{%32, %33, %34, %35}, %36, 1, 1, 1, %37", MOERUN_HELD_OPERANDS);
  } else if constexpr (kWidth == 80) {
    MOERUN_WGMMA(80, "{%40, %41, %42, %43}, %44, 1, 1, 1, %45", MOERUN_HELD_OPERANDS);
  } else if constexpr (kWidth == 96) {
    MOERUN_WGMMA(96, "{%48, %49, %50, %51}, %52, 1, 1, 1, %53", MOERUN_HELD_OPERANDS);
  } else if constexpr (kWidth == 112) {
    MOERUN_WGMMA(112, "{%56, %57, %58, %59}, %60, 1, 1, 1, %61", MOERUN_HELD_OPERANDS);
  } else if constexpr (kWidth == 128) {
    MOERUN_WGMMA(128, "{%64, %65, %66, %67}, %68, 1, 1, 1, %69", MOERUN_HELD_OPERANDS);
  } else {
    static_assert(kWidth == 256, "no instruction of this width is listed");
    MOERUN_WGMMA(256, "{%128, %129, %130, %131}, %132, 1, 1, 1, %133", MOERUN_HELD_OPERANDS);
  }
}

// With `a` in shared memory too. Unless kAdds, the product replaces the sums.
template <int kWidth, bool kAdds>
__device__ inline void wgmma(float (&sums)[kWidth / 2], std::uint64_t a, std::uint64_t b) {
  if constexpr (kWidth == 64) {
    MOERUN_WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int{kAdds}));
  } else {
    static_assert(kWidth == 128, "no instruction of this width is listed");
    MOERUN_WGMMA(128, "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int{kAdds}));
  }
}

}  // namespace moerun::gpu
