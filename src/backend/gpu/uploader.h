#pragma once

#include <span>
#include <vector>

#include "backend/gpu/host_memory.h"
#include "backend/gpu/runtime.h"
#include "backend/gpu/weight_placer.h"
#include "base/thread_pool.h"

namespace moerun::gpu {

// Moves weights to the device through a small staging area, so that there is never a second copy.
class Uploader final : public WeightSink {
 public:
  Uploader(Queue& queue, int threads, ExpertHomes* homes, std::span<std::uint8_t> workbench);

  void upload(const Matrix& first, const Matrix* second, ExpertRange experts,
              const PackedPlace& place) override;
  void copy(void* to, const void* from, std::size_t bytes) override {
    queue_.copy(to, from, bytes);
  }
  ExpertHome make_home(int experts, std::int64_t expert_bytes) override {
    return homes_->add(experts, expert_bytes);
  }
  std::shared_ptr<std::uint8_t> pinned(std::int64_t bytes) override {
    return allocate_pinned(bytes);
  }
  std::span<std::uint8_t> workbench() override { return workbench_; }

 private:
  // Whole experts, or some rows of one.
  struct Piece {
    int first_expert = 0;
    int experts = 0;
    int first_row = 0;
    int rows = 0;
  };

  RowBuffers stage(const Matrix& matrix, const Piece& piece, std::int64_t offset);

  Queue& queue_;
  ExpertHomes* homes_;
  std::span<std::uint8_t> workbench_;
  ThreadPool pool_;
  PinnedMemory host_;
  DeviceMemory device_;
};

}  // namespace moerun::gpu
