#pragma once

#include "backend/gpu/kernels/common/lanes.cuh"

namespace moerun::gpu {

template <class Number = Bf16>
void mma(float* sums, const std::uint32_t (&a)[4], std::uint32_t b0, std::uint32_t b1) {
  emulator::mma(sums, a, b0, b1, std::is_same_v<Number, F16>);
}

inline void copy_async(std::uint32_t to, const void* from, bool valid = true) {
  emulator::copy_async(to, from, 16, valid);
}

inline void copy_vector_if(bool copies, std::uint32_t to, const void* vectors, unsigned index) {
  if (copies) {
    copy_async(to, static_cast<const uint4*>(vectors) + index);
  }
}

template <int kMostBytes>
void copy_async_once(std::uint32_t to, const std::uint8_t* from, int bytes) {
  for (int at = lane_index() * 16; at < std::min(bytes, kMostBytes); at += kWarpLanes * 16) {
    copy_async(to + at, from + at);
  }
}

template <class Words>
void load_if(bool loads, const void* from, std::int64_t offset, Words& to) {
  if (loads) {
    std::memcpy(&to, static_cast<const std::uint8_t*>(from) + offset, sizeof to);
  }
}

inline void copy_async_through_l1(std::uint32_t to, const void* from) {
  copy_async(to, from);
}
inline void commit_copies() {
  emulator::commit(emulator::Unit::copies);
}

template <int kPending>
void wait_for_copies() {
  emulator::wait(emulator::Unit::copies, kPending);
}

inline bool any_lane(bool says) {
  return count_lanes(says) > 0;
}

inline void meet_at(int barrier, int threads) {
  emulator::meet(barrier, threads);
}

inline void pass_by(int barrier, int threads) {
  emulator::meet(barrier, threads, false, false);
}

inline void load_matrices(std::uint32_t (&out)[4], std::uint32_t row) {
  emulator::load_matrices(out, row, false);
}

inline void load_matrices_transposed(std::uint32_t (&out)[4], std::uint32_t row) {
  emulator::load_matrices(out, row, true);
}

}  // namespace moerun::gpu
