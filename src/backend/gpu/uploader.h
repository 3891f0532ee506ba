#pragma once

#include <span>
#include <vector>

#include "backend/gpu/runtime.h"
#include "backend/gpu/weight_placer.h"
#include "base/thread_pool.h"

namespace moerun::gpu {

// Moves weights to the device through a small staging area, so that there is never a second copy.
class Uploader final : public WeightSink {
 public:
  Uploader(Queue& queue, int threads);

  void upload(const Matrix& first, const Matrix* second, const PackedPlace& place) override;
  void upload(std::span<const float> values, float* to) override;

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
  ThreadPool pool_;
  PinnedMemory host_;
  DeviceMemory device_;
};

}  // namespace moerun::gpu
