// Joins the results of the pieces that split a row's positions.
#include "backend/gpu/kernels/attention/attention.cuh"

namespace moerun::gpu {
namespace {

constexpr int kWarps = MergeSplits::kWarps;

template <int kHeadSize, int kColumns>
__global__ __launch_bounds__(kWarps* kWarpLanes) void merge_splits_kernel(
    const __grid_constant__ MergeSplits job) {
  constexpr int kColumnLanes = kColumns / 4;
  constexpr int kSplitsOfPass = kWarps * kWarpLanes / kColumnLanes;
  constexpr int kBatch = 5;  // Splits that a thread has in flight.
  __shared__ StoredPartial<kColumns> of_warps[kWarps];
  const SplitRow row = job.rows[blockIdx.z];
  if (row.splits == 0) {
    return;
  }
  const int head = blockIdx.y;
  const int place = 4 * (threadIdx.x % kColumnLanes);
  const int column = blockIdx.x * kColumns + place;
  const float sink = sink_of(job, head);
  start_next_kernel();
  wait_for_inputs();

  // A running softmax over this thread's splits.
  const float4 gate = gate_of(job, row.row, head, column);
  float4 weighted = {};
  float top = kNoScore;
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < row.splits; first += kBatch * kSplitsOfPass) {
    float4 parts[kBatch];
    float2 tops_and_sums[kBatch];
    float new_top = top;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int split = first + i * kSplitsOfPass + threadIdx.x / kColumnLanes;
      const bool exists = split < row.splits;
      const auto& stored = partial_of<kHeadSize>(job, row.first_partial + split, head);
      parts[i] = exists ? load_four(stored.weighted + column) : float4{};
      tops_and_sums[i] = exists ? float2{stored.top, stored.sum} : float2{kNoScore, 0};
      new_top = fmaxf(new_top, tops_and_sums[i].x);
    }
    new_top = max_lanes<kColumnLanes>(new_top);
    const float factor = fast_exp2(top - new_top);
    weighted = weighted * factor;
    sum *= factor;
    top = new_top;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float weight = fast_exp2(tops_and_sums[i].x - top);
      weighted = weighted + parts[i] * weight;
      sum += tops_and_sums[i].y * weight;
    }
  }

  // The warp's total.
  weighted = {sum_lanes<kColumnLanes>(weighted.x), sum_lanes<kColumnLanes>(weighted.y),
              sum_lanes<kColumnLanes>(weighted.z), sum_lanes<kColumnLanes>(weighted.w)};
  sum = sum_lanes<kColumnLanes>(sum);
  if (lane_index() < kColumnLanes) {
    StoredPartial<kColumns>& own = of_warps[threadIdx.x / kWarpLanes];
    *reinterpret_cast<float4*>(own.weighted + place) = weighted;
    own.top = top;
    own.sum = sum;
  }
  __syncthreads();

  // The block's.
  if (threadIdx.x >= kColumnLanes) {
    return;
  }
  const MergedFour merged = merge_partials(of_warps, place, sink);
  store_rounded(job.mixed + head_offset(job, row.row, head) + column,
                merged.weighted * gate * __fdividef(1, merged.sum));
}

}  // namespace

void launch_kernel(Queue& queue, const MergeSplits& job, const LaunchShape& shape) {
  with_layout<kWidestHead, CacheType::bf16>(job, [&]<class Layout>(Layout) {
    constexpr int kHeadSize = Layout::kHeadSize;
    enqueue(queue,
            job.columns == MergeSplits::kFewColumns
                ? merge_splits_kernel<kHeadSize, MergeSplits::kFewColumns>
                : merge_splits_kernel<kHeadSize, MergeSplits::kManyColumns>,
            shape, job);
  });
}

}  // namespace moerun::gpu
