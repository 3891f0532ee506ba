// Attention in plain f32, for decode and prefill alike. A block takes one head of one token, once
// its keys and values are in the cache. Eight lanes share a position, and keep a running softmax
// over those that they take. Scores are in units of log2.
#include "backend/gpu/kernels/attention/attention.cuh"

namespace moerun::gpu {
namespace {

constexpr int kThreads = PlainAttention::kThreads;
constexpr int kTeamLanes = 8;
constexpr int kTeams = kThreads / kTeamLanes;
constexpr int kTeamPositions = kPageTokens / kTeams;  // Of each page.

// A lane holds eight neighbouring elements of every 64 of a head.
template <int kHeadSize>
class Team {
  static constexpr int kFours = kHeadSize / kTeamLanes / 4;
  using Part = float4[kFours];

 public:
  __device__ Team(const Bf16* query, float scale) : scale_(scale) { load(query, query_); }

  // `keys` is that of the page's position `first`. Only positions from `begin` to `last` count.
  __device__ void attend(const Bf16* keys, int first, int begin, int last) {
    const Bf16* rows[kTeamPositions];
    float scores[kTeamPositions];
    float top = top_;
#pragma unroll
    for (int i = 0; i < kTeamPositions; ++i) {
      const int position = first + i * kTeams + threadIdx.x / kTeamLanes;
      // Other positions may hold another sequence's leavings, which may not be finite.
      const int seen = min(max(position, begin), last);
      rows[i] = keys + (seen - first) * kHeadSize;
      const float score = dot(rows[i]) * scale_;
      scores[i] = position == seen ? score : -INFINITY;
      top = fmaxf(top, scores[i]);
    }
    const float factor = fast_exp2(top_ - top);
    top_ = top;
    sum_ *= factor;
#pragma unroll
    for (float4& four : weighted_) {
      four = four * factor;
    }
#pragma unroll
    for (int i = 0; i < kTeamPositions; ++i) {
      add(fast_exp2(scores[i] - top), rows[i] + kPageTokens * kHeadSize);
    }
  }

  __device__ void store(StoredPartial<kHeadSize>& out) const {
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      *reinterpret_cast<float4*>(out.weighted + element(i)) = weighted_[i];
    }
    if (threadIdx.x % kTeamLanes == 0) {
      out.top = top_;
      out.sum = sum_;
    }
  }

 private:
  __device__ static int element(int four) {
    return four / 2 * 64 + threadIdx.x % kTeamLanes * 8 + four % 2 * 4;
  }

  __device__ static void load(const Bf16* head, Part& part) {
#pragma unroll
    for (int i = 0; i < kFours; i += 2) {
      const uint4 pairs = *reinterpret_cast<const uint4*>(head + element(i));
      part[i] = widen_four(pairs.x, pairs.y);
      part[i + 1] = widen_four(pairs.z, pairs.w);
    }
  }

  __device__ float dot(const Bf16* stored) const {
    Part key;
    load(stored, key);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      sum = add_products(sum, query_[i], key[i]);
    }
    return sum_lanes<1, kTeamLanes>(sum);
  }

  __device__ void add(float weight, const Bf16* stored) {
    Part value;
    load(stored, value);
    sum_ += weight;
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      weighted_[i] = weighted_[i] + value[i] * weight;
    }
  }

  float scale_;
  Part query_;
  Part weighted_ = {};
  float top_ = kNoScore;
  float sum_ = 0;
};

template <int kHeadSize>
__global__ __launch_bounds__(kThreads) void attention_kernel(
    const __grid_constant__ PlainAttention job) {
  __shared__ StoredPartial<kHeadSize> of_teams[kTeams];
  const RowRun run = job.runs[blockIdx.z];
  const int head = blockIdx.x;
  const int split = job.splits > 1 ? blockIdx.y : 0;
  const int place = job.splits > 1 ? 0 : blockIdx.y;
  const int row = run.first_row + place;
  const int position = run.first_position + place;
  const int splits = splits_of(job, position);
  if (place >= run.rows || split >= splits) {
    return;
  }
  const int offset = (row * job.heads + head) * kHeadSize;
  Team<kHeadSize> team(job.queries + offset, score_scale(job, position));
  const int begin = first_visible(job, position);
#pragma unroll 1
  for (int page = begin / kPageTokens + split; page <= position / kPageTokens; page += splits) {
    const int first = page * kPageTokens;
    team.attend(cached_key<kHeadSize>(job, run.slot, head / job.group(), first), first, begin,
                position);
  }
  team.store(of_teams[threadIdx.x / kTeamLanes]);
  __syncthreads();

  const int column = 4 * threadIdx.x;
  if (column >= kHeadSize) {
    return;
  }
  const float sink = job.sinks == nullptr || split > 0 ? -INFINITY : job.sinks[head] * kLog2E;
  const MergedFour merged = merge_partials(of_teams, column, sink);
  if (job.splits == 1) {
    const float4 gate = gate_of<kHeadSize>(job, row, head, column);
    store_rounded(job.mixed + offset + column, merged.weighted * gate * __fdividef(1, merged.sum));
    return;
  }
  StoredPartial<kHeadSize>& own = partials_of<kHeadSize>(job, blockIdx.z, head)[split];
  *reinterpret_cast<float4*>(own.weighted + column) = merged.weighted;
  if (column == 0) {
    own.top = merged.top;
    own.sum = merged.sum;
  }
}

}  // namespace

void launch_kernel(Queue& queue, const PlainAttention& job, const LaunchShape& shape) {
  with_head_size(job.head_size, [&](auto size) {
    queue.launch(attention_kernel<decltype(size)::value>, shape, job);
  });
}

}  // namespace moerun::gpu
