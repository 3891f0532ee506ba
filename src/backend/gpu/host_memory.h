// The host's memory that a stage keeps experts, pages and slots in.
#pragma once

#include <cstdint>
#include <deque>
#include <memory>

#include "backend/gpu/weight_placer.h"
#include "base/thread_pool.h"

namespace moerun::gpu {

// How much more the stages may pin. MOERUN_MAX_PINNED sets it.
using PinQuota = std::int64_t;
PinQuota pin_quota_from_environment();

// On huge pages where there are any, and pinned if the quota and the system allow it.
class HostMemory {
 public:
  HostMemory(std::int64_t bytes, PinQuota& quota, ThreadPool& pool);
  ~HostMemory();
  HostMemory(const HostMemory&) = delete;
  HostMemory& operator=(const HostMemory&) = delete;

  [[nodiscard]] std::uint8_t* data() const { return data_; }

  // Where kernels find it; null if it is not pinned.
  [[nodiscard]] std::uint8_t* on_device() const { return on_device_; }

 private:
  std::int64_t bytes_;
  PinQuota& quota_;
  std::uint8_t* data_ = nullptr;
  std::uint8_t* on_device_ = nullptr;
};

// The homes of a stage's experts. Those that cannot be pinned reach the card through one pinned
// buffer, which the host fills when a kernel has listed the misses.
class ExpertHomes {
 public:
  // The buffer is pinned first, while that is still possible.
  ExpertHomes(std::int64_t most_missed_bytes, PinQuota& quota, int threads);

  ExpertHome add(int experts, std::int64_t expert_bytes);

  // Once all are added: frees the buffer, unless one needs it.
  void finish();

  // Of the first, if it is pinned; or else the buffer.
  [[nodiscard]] std::span<const std::uint8_t> pinned_sample() const;

 private:
  struct Home {
    ExpertHomes* owner;
    std::int64_t bytes;
    std::int64_t expert_bytes;
    std::unique_ptr<HostMemory> memory;
  };

  static void bring(void* home);

  PinQuota& quota_;
  ThreadPool pool_;
  std::int64_t buffer_bytes_;
  std::unique_ptr<HostMemory> buffer_;  // And after it, ExpertCache::wanted.
  std::deque<Home> homes_;
};

}  // namespace moerun::gpu
