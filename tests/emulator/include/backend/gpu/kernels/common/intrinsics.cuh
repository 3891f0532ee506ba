// The plain forms of the real header, but with the tensor tiers' addresses of shared memory.
#pragma once

#define MOERUN_PORTABLE_KERNELS
#define SharedAddress PlainSharedAddress
#define shared_address plain_shared_address
#define in_shared plain_in_shared
#define dynamic_shared plain_dynamic_shared
#include_next "backend/gpu/kernels/common/intrinsics.cuh"
#undef SharedAddress
#undef shared_address
#undef in_shared
#undef dynamic_shared
#undef MOERUN_PTX
#define MOERUN_PTX 1

namespace moerun::gpu {

using SharedAddress = std::uint32_t;

inline SharedAddress shared_address(const void* pointer) {
  return static_cast<const std::uint8_t*>(pointer) - swizzled_memory;
}

template <class T>
T* in_shared(SharedAddress address) {
  return reinterpret_cast<T*>(emulator::shared(address));
}

template <class T = std::uint8_t, int kAlignment = 16>
T* dynamic_shared() {
  return reinterpret_cast<T*>(swizzled_memory);
}

}  // namespace moerun::gpu
