// The kernels before and after attention, which all tiers share.
#include "backend/gpu/kernels/attention/attention.cuh"

namespace moerun::gpu {
namespace {

constexpr int kPreparingWarps = PrepareHeads::kWarps;

// A warp takes a head.
template <int kHeadSize>
__global__ __launch_bounds__(kPreparingWarps* kWarpLanes) void prepare_heads_kernel(
    const __grid_constant__ PrepareHeads job) {
  using Vector = Head<kHeadSize>;
  constexpr int kBatch = 3;  // Heads that a warp has in flight.
  const RowRun band = job.runs[blockIdx.y];
  wait_then_start_next();
  if (blockIdx.x >= band.rows) {
    return;
  }
  const int row = band.first_row + blockIdx.x;
  const int heads = job.heads + 2 * job.kv_heads;
  const auto rotation = Vector::rotation_of(job, row);
  Bf16* keys = cached_key<kHeadSize>(job, band.slot, 0, band.first_position + blockIdx.x);
  for (int first = warp_index() * kBatch; first < heads; first += kPreparingWarps * kBatch) {
    Vector batch[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      batch[i] = Vector::of_row(job, row, min(first + i, heads - 1));
    }
#pragma unroll
    for (int i = 0; i < kBatch && first + i < heads; ++i) {
      const int index = first + i;
      const bool is_query = index < job.heads;
      const bool is_value = index >= job.heads + job.kv_heads;
      const DeviceNorm& norm = is_query ? job.query_norm : job.key_norm;
      if (!is_value) {
        if (norm.gain != nullptr) {
          batch[i].normalize(Vector::gain_of(norm), norm.epsilon);
        }
        batch[i].rotate(rotation);
      }
      const int kv_head = index - job.heads - (is_value ? job.kv_heads : 0);
      batch[i].store(is_query ? job.queries + (row * job.heads + index) * kHeadSize
                              : keys + (2 * kv_head + is_value) * kPageTokens * kHeadSize);
    }
  }
}

constexpr int kMergedColumns = MergeSplits::kColumns;
constexpr int kColumnLanes = kMergedColumns / 4;
constexpr int kMergingWarps = MergeSplits::kWarps;
constexpr int kSplitsOfPass = kMergingWarps * kWarpLanes / kColumnLanes;

template <int kHeadSize>
__global__ __launch_bounds__(kMergingWarps* kWarpLanes) void merge_splits_kernel(
    const __grid_constant__ MergeSplits job) {
  constexpr int kBatch = 5;  // Splits that a thread has in flight.
  __shared__ StoredPartial<kMergedColumns> of_warps[kMergingWarps];
  const RowRun row = job.runs[blockIdx.z];
  const int head = blockIdx.y;
  const int place = 4 * (threadIdx.x % kColumnLanes);
  const int column = blockIdx.x * kMergedColumns + place;
  const int splits = splits_of(job, row.first_position);
  const StoredPartial<kHeadSize>* stored = partials_of<kHeadSize>(job, blockIdx.z, head);
  start_next_kernel();
  wait_for_inputs();

  const float4 gate = gate_of<kHeadSize>(job, row.first_row, head, column);
  float4 weighted = {};
  float top = kNoScore;
  float sum = 0;
#pragma unroll 1
  for (int first = 0; first < splits; first += kBatch * kSplitsOfPass) {
    float4 parts[kBatch];
    float2 tops_and_sums[kBatch];
    float new_top = top;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int split = first + i * kSplitsOfPass + threadIdx.x / kColumnLanes;
      const bool exists = split < splits;
      parts[i] = exists ? load_four(stored[split].weighted + column) : float4{};
      tops_and_sums[i] =
          exists ? float2{stored[split].top, stored[split].sum} : float2{kNoScore, 0};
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
  weighted = {sum_lanes<kColumnLanes>(weighted.x), sum_lanes<kColumnLanes>(weighted.y),
              sum_lanes<kColumnLanes>(weighted.z), sum_lanes<kColumnLanes>(weighted.w)};
  sum = sum_lanes<kColumnLanes>(sum);
  if (lane_index() < kColumnLanes) {
    StoredPartial<kMergedColumns>& own = of_warps[threadIdx.x / kWarpLanes];
    *reinterpret_cast<float4*>(own.weighted + place) = weighted;
    own.top = top;
    own.sum = sum;
  }
  __syncthreads();
  if (threadIdx.x >= kColumnLanes) {
    return;
  }
  const MergedFour merged = merge_partials(of_warps, place);
  store_rounded(job.mixed + (row.first_row * job.heads + head) * kHeadSize + column,
                merged.weighted * gate * __fdividef(1, merged.sum));
}

}  // namespace

void launch_kernel(Queue& queue, const PrepareHeads& job, const LaunchShape& shape) {
  with_head_size(job.head_size, [&](auto size) {
    queue.launch(prepare_heads_kernel<decltype(size)::value>, shape, job);
  });
}

void launch_kernel(Queue& queue, const MergeSplits& job, const LaunchShape& shape) {
  with_head_size(job.head_size, [&](auto size) {
    queue.launch(merge_splits_kernel<decltype(size)::value>, shape, job);
  });
}

}  // namespace moerun::gpu
