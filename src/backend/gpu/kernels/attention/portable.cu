// Attention in plain f32, for decode and prefill alike. A block takes one head of one token, once
// its keys and values are in the cache. Eight lanes share a position, and keep a running softmax
// over those that they take.
#include "backend/gpu/kernels/attention/head.cuh"

namespace moerun::gpu {
namespace {

constexpr int kThreads = PlainAttention::kThreads;
constexpr int kTeamLanes = 8;
constexpr int kTeams = kThreads / kTeamLanes;
constexpr int kTeamPositions = kPageTokens / kTeams;  // Of each page.

// A lane holds eight neighbouring elements of every 64 of a head.
template <class Layout>
class Team {
  static constexpr int kHeadSize = Layout::kHeadSize;
  static constexpr int kFours = kHeadSize / kTeamLanes / 4;
  using Part = float4[kFours];

 public:
  __device__ Team(const float4* query, float scale) : scale_(scale) {
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      query_[i] = query[element(i) / 4];
    }
  }

  // Takes a page's worth of positions. `locate` gives each one's CachedPlace. For one that is not
  // seen it gives another's, since its own may hold leavings that are not finite.
  template <class Locate>
  __device__ void attend(const Locate& locate) {
    CachedPlace places[kTeamPositions];
    float scores[kTeamPositions];
    float top = top_;
#pragma unroll
    for (int i = 0; i < kTeamPositions; ++i) {
      places[i] = locate(i * kTeams + threadIdx.x / kTeamLanes);
      const float score = dot(places[i].keys, places[i].place) * scale_;
      scores[i] = places[i].is_seen ? score : -INFINITY;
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
      add(fast_exp2(scores[i] - top), places[i].keys + Layout::kBytes, places[i].place);
    }
  }

  __device__ void store(StoredPartial<kHeadSize>& out) const {
#pragma unroll
    for (int i = 0; i < kFours; i += 2) {
      const float4 low = weighted_[i];
      const float4 high = weighted_[i + 1];
      float eight[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      if constexpr (Layout::kIsQuantized) {
        spread<0b111, kCacheGroup / 8>(eight);
      }
      store_four(out.weighted + element(i), {eight[0], eight[1], eight[2], eight[3]});
      store_four(out.weighted + element(i + 1), {eight[4], eight[5], eight[6], eight[7]});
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

  __device__ static void widen(const void* vector, float4* fours) {
    const uint4 pairs = *static_cast<const uint4*>(vector);
    fours[0] = widen_four(pairs.x, pairs.y);
    fours[1] = widen_four(pairs.z, pairs.w);
  }

  template <class Number>
  __device__ static void load(const std::uint8_t* page, int place, Part& part) {
#pragma unroll
    for (int i = 0; i < kFours; i += 2) {
      const std::uint8_t* vector = page + Layout::vector_offset(place, element(i) / 8);
      if constexpr (Layout::kIsQuantized) {
        const uint2 codes = *reinterpret_cast<const uint2*>(vector);
        const float scale = value_of(*reinterpret_cast<const Number*>(
            page + Layout::scale_offset(place, element(i) / kCacheGroup)));
        part[i] = widen_codes(codes.x, scale);
        part[i + 1] = widen_codes(codes.y, scale);
      } else {
        widen(vector, part + i);
      }
    }
  }

  __device__ float dot(const std::uint8_t* keys, int place) const {
    Part key;
    load<typename Layout::KeyNumber>(keys, place, key);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      sum = add_products(sum, query_[i], key[i]);
    }
    return sum_lanes<1, kTeamLanes>(sum);
  }

  __device__ void add(float weight, const std::uint8_t* values, int place) {
    Part value;
    load<Bf16>(values, place, value);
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

// By one warp. PrepareHeads has done the same, but kept only the 16 bits that tensor cores take.
template <class Layout>
__device__ void prepare_query(const AttentionBlock& block, int row, int head, float* to) {
  using Vector = Head<Layout::kHeadSize>;
  Vector query = Vector::normed_query(block, row, head);
  query.rotate(Vector::rotation_of(block, block.turns + row * block.turn_stride));
  query.template spread_for<Layout>();
  query.store(to);
}

template <class Layout>
__global__ __launch_bounds__(kThreads) void attention_kernel(
    const __grid_constant__ PlainAttention job) {
  constexpr int kHeadSize = Layout::kHeadSize;
  __shared__ StoredPartial<kHeadSize> of_teams[kTeams];
  __shared__ float4 query[kHeadSize / 4];
  const Piece piece = job.pieces[blockIdx.z];
  const int head = blockIdx.x;
  const int place = blockIdx.y;
  if (place >= piece.rows) {
    return;
  }
  const int row = piece.first_row + place;
  const int position = piece.first_position + place;
  const int offset = head_offset(job, row, head);
  if (warp_index() == 0) {
    prepare_query<Layout>(job, row, head, reinterpret_cast<float*>(query));
  }
  __syncthreads();
  Team<Layout> team(query, score_scale(job, position));
  const int kv_head = head / job.group;
  const bool is_sparse = job.chosen.starts != nullptr;
  const int begin = first_visible(job, position);
  const PositionRange range = is_sparse ? sparse_range_of<kPageTokens>(job.chosen, piece)
                                        : range_of<kPageTokens>(job, piece, position + 1);
#pragma unroll 1
  for (int first = max(range.begin, begin - begin % kPageTokens); first < range.end;
       first += kPageTokens) {
    const std::uint8_t* keys = Layout::keys(job, piece.slot, kv_head, first);
    team.attend([&](int ahead) {
      if (is_sparse) {
        return chosen_place<Layout>(job, job.chosen.starts_of(row), kv_head, first + ahead,
                                    range.end);
      }
      const int seen = min(max(first + ahead, begin), position);
      return CachedPlace{keys, seen - first, first + ahead == seen};
    });
  }
  team.store(of_teams[threadIdx.x / kTeamLanes]);
  __syncthreads();

  const int column = 4 * threadIdx.x;
  if (column >= kHeadSize) {
    return;
  }
  if (piece.splits == 1) {
    const MergedFour merged = merge_partials(of_teams, column, sink_of(job, head));
    const float4 gate = gate_of(job, row, head, column);
    store_rounded(job.mixed + offset + column, merged.weighted * gate * __fdividef(1, merged.sum));
    return;
  }
  const MergedFour merged = merge_partials(of_teams, column);
  StoredPartial<kHeadSize>& own = partial_of<kHeadSize>(job, piece, place, head);
  *reinterpret_cast<float4*>(own.weighted + column) = merged.weighted;
  if (column == 0) {
    own.top = merged.top;
    own.sum = merged.sum;
  }
}

}  // namespace

void launch_kernel(Queue& queue, const PlainAttention& job, const LaunchShape& shape) {
  with_layout<kWidestHead>(
      job, [&]<class Layout>(Layout) { enqueue(queue, attention_kernel<Layout>, shape, job); });
}

}  // namespace moerun::gpu
