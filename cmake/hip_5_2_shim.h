// Lets Debian 12's HIP headers, which rely on three things that clang has since dropped, compile
// and link. Only scripts/compile-hip-without-rocm uses it.
#pragma once

#define __AMDGCN_WAVEFRONT_SIZE 32

#include <hip/hip_runtime.h>

#define atomicInc(address, limit) \
  __builtin_amdgcn_atomic_inc32(address, limit, __ATOMIC_RELAXED, "agent")

extern "C" __device__ inline void __atomic_work_item_fence(__cl_mem_fence_flags, __memory_order,
                                                           __memory_scope) {
  __builtin_amdgcn_fence(__ATOMIC_SEQ_CST, "");
}
