// How the warps of a vector product's block bring their sums to the one that ends the strip.
#pragma once

#include "backend/gpu/kernels/common/fours.cuh"
#include "backend/gpu/kernels/products/product.h"

namespace moerun::gpu {

constexpr int kMaxSlices = VectorProduct::kMaxSlices;

// By one warp: the pending factor of a row of the input.
class Factor {
 public:
  __device__ Factor(const PendingFactor& factor, int row)
      : factor_(factor),
        from_(computed_now(factor.squares + row * factor.count + 4 * lane_index())) {}

  __device__ float load() const {
    constexpr int kBatch = 3;  // Loads that a lane has in flight.
    constexpr int kStep = 4 * kWarpLanes;
    if (!factor_.is_pending()) {
      return 1;
    }
    const int left = factor_.count - 4 * lane_index();
    float sum = 0;
#pragma unroll 1
    for (int first = 0; first < factor_.count; first += kBatch * kStep) {
#pragma unroll
      for (int i = 0; i < kBatch * kStep; i += kStep) {
        sum += sum_four(first + i < left ? load_four(from_ + first + i) : float4{});
      }
    }
    return rsqrtf(fmaf(sum_lanes(sum), fast_reciprocal(factor_.width), factor_.epsilon));
  }

 private:
  const PendingFactor& factor_;
  const float* from_;
};

// What becomes of a row's total: it is scaled, the offset is added, and it goes to a Target.
template <class Target>
struct alignas(16) RowEnding {
  float scale;
  float offset;
  Target target;
};

// Adds the warps' sums in a fixed order. The rows' endings wait here too: from a register that
// spills, one would come back behind the next kernel's weights.
template <class Target>
class StripTotal {
 public:
  // In the ending warp, lanes i and i + kStripRows have row i.
  __device__ static int own_row() { return lane_index() % kStripRows; }

  __device__ explicit StripTotal(int warp) {
    __shared__ Row rows[kStripRows];
    row_ = computed_now(shared_address(rows + own_row()));
    sum_ = computed_now(shared_address(rows[lane_index() / 2].sums + warp));
  }

  // By the ending warp, as is `keep`.
  __device__ void clear_absent_warps() const {
#pragma unroll
    for (int warp = 1; warp < kMaxSlices; ++warp) {
      if (warp * kWarpLanes >= blockDim.x) {
        row().sums[warp] = 0;
      }
    }
  }

  __device__ void keep(const RowEnding<Target>& ending) const { row().ending = ending; }

  // By all warps, after those.
  __device__ void add(float sum) const {
    *in_shared<float>(sum_) = sum;
    __syncthreads();
  }

  // By the ending warp, after that.
  __device__ float result(Target& target) const {
    static_assert(kMaxSlices == 16);
    const RowEnding<Target> ending = row().ending;
    const auto four = [&](int index) { return load_four(row().sums + 4 * index); };
    const float total = sum_four((four(0) + four(1)) + (four(2) + four(3)));
    target = ending.target;
    return fmaf(total, ending.scale, ending.offset);
  }

 private:
  struct Row {
    float sums[kMaxSlices];
    RowEnding<Target> ending;
  };

  __device__ Row& row() const { return *in_shared<Row>(row_); }

  SharedAddress row_;
  SharedAddress sum_;
};

}  // namespace moerun::gpu
