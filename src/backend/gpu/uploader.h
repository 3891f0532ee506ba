#pragma once

#include <span>
#include <vector>

#include "backend/gpu/kernels/packed_matrix.h"
#include "backend/gpu/runtime.h"
#include "base/thread_pool.h"
#include "checkpoint/matrix.h"

namespace moerun::gpu {

// Where the strips of some stored matrix lie within a packed stack.
struct PackedPlace {
  std::uint8_t* tiles = nullptr;  // Of the first expert.
  std::int64_t expert_stride = 0;
  std::int64_t strip_bytes = 0;
  int strip_tiles = 0;  // Further columns, like further strips, continue in the next expert.
  int strips = 0;
};

// Moves weights to the device through a small staging area, so that there is never a second copy.
class Uploader {
 public:
  Uploader(Queue& queue, int threads);

  // With `second`, of the same shape and format, the rows of the two alternate.
  void upload(const Matrix& first, const Matrix* second, const PackedPlace& place);

  void upload(std::span<const float> values, float* to);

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
