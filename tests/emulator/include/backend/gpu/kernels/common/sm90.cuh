#pragma once

#include "backend/gpu/kernels/common/intrinsics.cuh"

namespace moerun::gpu {

using emulator::arrive_after_copies;
using emulator::arrive_in_cluster;
using emulator::copy_bulk;
using emulator::wait_for_barrier;
using emulator::wait_for_cluster;

inline bool is_elected() {
  return lane_index() == 0;
}

inline void publish_shared() {}

template <int kCount = 1>
void start_barrier(std::uint32_t first, int arrivals = 1) {
  for (int i = 0; i < kCount; ++i) {
    emulator::start_barrier(first + 8 * i, arrivals);
  }
}

inline void arrive_at(std::uint32_t barrier) {
  emulator::arrive(barrier, 0);
}

inline void expect_bytes(std::uint32_t barrier, int bytes) {
  emulator::arrive(barrier, bytes);
}

inline void copy_bulk_once(std::uint32_t to, const void* from, int bytes, std::uint32_t barrier) {
  expect_bytes(barrier, bytes);
  copy_bulk(to, from, bytes, barrier);
}

inline void prefetch_to_l2(const void* /*from*/, int /*bytes*/) {}
inline void join_cluster() {
  arrive_in_cluster();
}

inline void send_to_block(int block, SharedAddress address, const float (&four)[4]) {
  std::memcpy(emulator::shared(address, block), four, sizeof four);
}

}  // namespace moerun::gpu
