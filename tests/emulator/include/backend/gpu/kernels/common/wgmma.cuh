#pragma once

#include "backend/gpu/kernels/common/ptx.cuh"

namespace moerun::gpu {

constexpr bool kCompilesWgmma = true;
constexpr int kSwizzleBytes = 1024;

inline std::uint64_t swizzled_operand(std::uint32_t address, int block_bytes = 16) {
  return static_cast<std::uint64_t>(block_bytes / 16) << 16 | address / 16;
}

inline void wgmma_fence() {}
inline void wgmma_commit() {
  emulator::commit(emulator::Unit::products);
}

template <int kPending>
void wgmma_wait() {
  emulator::wait(emulator::Unit::products, kPending);
}

template <class Registers>
void pin(Registers& /*registers*/) {}

template <int kWidth, bool kTransposed = false>
void wgmma(float (&sums)[kWidth / 2], const std::uint32_t (&a)[4], std::uint64_t b) {
  emulator::wgmma(sums, kWidth, a, 0, b, kTransposed, true);
}

template <int kWidth, bool kAdds>
void wgmma(float (&sums)[kWidth / 2], std::uint64_t a, std::uint64_t b) {
  emulator::wgmma(sums, kWidth, nullptr, a, b, false, kAdds);
}

template <int kCount>
void take_registers() {}

template <int kCount>
void give_up_registers() {}

}  // namespace moerun::gpu
