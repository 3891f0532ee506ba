// Norms, RoPE, the cache write and attention for one new token of a sequence. A block reads a KV
// head once for up to eight query heads: they are the eight columns of the tensor cores' product,
// and 16 positions are its rows. Cached keys and values go straight into registers, the first of
// them before the kernel waits. Scores are in units of log2.
#include "backend/gpu/kernels/attention/attention.cuh"
#include "backend/gpu/kernels/common/ptx.cuh"

namespace moerun::gpu {
namespace {

constexpr int kWarps = kHeadsOfBlock;  // Each also prepares and finishes one query head.
constexpr int kSpan = 16;              // Positions of one product.

// The spans that a warp has in flight: 8 KB or more.
template <int kHeadSize>
constexpr int kSpansOfRound = kHeadSize == 64 ? 2 : 1;

// A StoredPartial, across a warp.
template <int kHeadSize>
struct Partial {
  Head<kHeadSize> weighted;
  float top = kNoScore;
  float sum = 0;

  // Adds the partials of a block's warps, loading all before it uses any.
  __device__ void merge(const StoredPartial<kHeadSize> (&stored)[kWarps][kHeadsOfBlock], int head) {
    Partial parts[kWarps];
    float new_top = top;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const StoredPartial<kHeadSize>& part = stored[i][head];
      parts[i] = {Head<kHeadSize>::load(part.weighted), part.top, part.sum};
      new_top = fmaxf(new_top, parts[i].top);
    }
    raise_top(new_top);
#pragma unroll
    for (const Partial& part : parts) {
      const float weight = fast_exp2(part.top - top);
      weighted.add(weight, part.weighted);
      sum += weight * part.sum;
    }
  }

  __device__ void raise_top(float new_top) {
    const float factor = fast_exp2(top - new_top);
    weighted.scale(factor);
    sum *= factor;
    top = new_top;
  }

  __device__ void add_sink(float logit) {
    raise_top(fmaxf(top, logit));
    sum += fast_exp2(logit - top);
  }
};

// One warp's pass over cached positions. Lane 4g + t keeps the state of heads 2t and 2t + 1. The
// order of a head's elements within a product is free, so every load is 16 bytes.
template <int kHeadSize>
class CacheReader {
  static constexpr int kSpans = kSpansOfRound<kHeadSize>;
  static constexpr int kKeyVectors = kHeadSize / 32;  // Of a position, for each lane.
  static constexpr int kValueVectors = kHeadSize / 64;

 public:
  static constexpr int kPositions = kSpans * kSpan;

  // Reads positions from `begin` up to, but not including, `end`.
  __device__ CacheReader(int begin, int end) : begin_(begin), end_(end) {}

  // `keys` is the cached key of position `first`, a multiple of kPositions.
  __device__ void load_keys(const Bf16* keys, int first) {
#pragma unroll
    for (int i = 0; i < 2 * kSpans; ++i) {
      const int offset = 8 * i + lane_index() / 4;
#pragma unroll
      for (int v = 0; v < kKeyVectors; ++v) {
        keys_[i][v] = load(keys, first, offset, 4 * v + lane_index() % 4);
      }
    }
  }

  __device__ void load_values(const Bf16* keys, int first) {
#pragma unroll
    for (int i = 0; i < 4 * kSpans; ++i) {
      const int offset = 8 * (i / 2) + 2 * (lane_index() % 4) + i % 2;
#pragma unroll
      for (int v = 0; v < kValueVectors; ++v) {
        values_[i][v] =
            load(keys + kPageTokens * kHeadSize, first, offset, 8 * v + lane_index() / 4);
      }
    }
  }

  // Turns the loaded keys into probabilities. `query` is that of head g, in shared memory.
  __device__ void score(const Bf16* query, float scale, int first) {
    float scores[kSpans][4] = {};
    float odd_steps[kSpans][4] = {};
#pragma unroll
    for (int v = 0; v < kKeyVectors; ++v) {
      const uint4 q = reinterpret_cast<const uint4*>(query)[4 * v + lane_index() % 4];
#pragma unroll
      for (int span = 0; span < kSpans; ++span) {
        const uint4 upper = keys_[2 * span][v];
        const uint4 lower = keys_[2 * span + 1][v];
        mma(scores[span], {upper.x, lower.x, upper.y, lower.y}, q.x, q.y);
        mma(odd_steps[span], {upper.z, lower.z, upper.w, lower.w}, q.z, q.w);
      }
    }
    float tops[2] = {tops_[0], tops_[1]};
#pragma unroll
    for (int i = 0; i < 4 * kSpans; ++i) {
      float& score = scores[i / 4][i % 4];
      const bool seen = sees(first + 8 * (i / 2) + lane_index() / 4);
      score = seen ? (score + odd_steps[i / 4][i % 4]) * scale : -INFINITY;
      tops[i % 2] = fmaxf(tops[i % 2], score);
    }
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      tops[head] = max_lanes<4>(tops[head]);
      const float factor = fast_exp2(tops_[head] - tops[head]);
      tops_[head] = tops[head];
      sums_[head] *= factor;
#pragma unroll
      for (int i = 0; i < kHeadSize / 8; ++i) {
        weighted_[i / 2][2 * (i % 2) + head] *= factor;
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kSpans; ++i) {
      const float even = fast_exp2(scores[i / 2][2 * (i % 2)] - tops_[0]);
      const float odd = fast_exp2(scores[i / 2][2 * (i % 2) + 1] - tops_[1]);
      sums_[0] += even;
      sums_[1] += odd;
      probabilities_[i] = transpose_matrix(pack_bf16(even, odd));
    }
  }

  // Product 4v + w has element 64v + 8g + 2w of the head in row g, and the next in row g + 8.
  __device__ void add_values() {
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
#pragma unroll
      for (int i = 0; i < kHeadSize / 16; ++i) {
        const auto word = [&](int position) {
          return (&values_[4 * span + position][i / 4].x)[i % 4];
        };
        const std::uint32_t a[4] = {
            __byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
            __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)};
        mma(weighted_[i], a, probabilities_[2 * span], probabilities_[2 * span + 1]);
      }
    }
  }

  __device__ void store(StoredPartial<kHeadSize> (&heads)[kHeadsOfBlock]) const {
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      StoredPartial<kHeadSize>& out = heads[2 * (lane_index() % 4) + head];
#pragma unroll
      for (int i = 0; i < kHeadSize / 16; i += 2) {
        *reinterpret_cast<float4*>(out.weighted + i / 4 * 64 + lane_index() / 4 * 8 + i % 4 * 2) = {
            weighted_[i][head], weighted_[i][2 + head], weighted_[i + 1][head],
            weighted_[i + 1][2 + head]};
      }
      const float sum = sum_lanes<4>(sums_[head]);
      if (lane_index() < 4) {
        out.top = tops_[head];
        out.sum = sum;
      }
    }
  }

 private:
  __device__ bool sees(int position) const { return position >= begin_ && position < end_; }

  __device__ uint4 load(const Bf16* rows, int first, int offset, int vector) const {
    const auto* row = reinterpret_cast<const uint4*>(rows + offset * kHeadSize);
    return sees(first + offset) ? __ldcg(row + vector) : uint4{};
  }

  int begin_;
  int end_;
  uint4 keys_[2 * kSpans][kKeyVectors];
  uint4 values_[4 * kSpans][kValueVectors];
  std::uint32_t probabilities_[2 * kSpans];
  float weighted_[kHeadSize / 16][4] = {};
  float tops_[2] = {kNoScore, kNoScore};
  float sums_[2] = {};
};

template <int kHeadSize>
struct SharedMemory {
  Bf16 queries[kHeadsOfBlock][kHeadSize + 32];  // Padded against bank conflicts.
  StoredPartial<kHeadSize> partials[kWarps][kHeadsOfBlock];
};

template <int kHeadSize>
__global__ __launch_bounds__(kWarps* kWarpLanes) void decode_attention_kernel(
    const __grid_constant__ DecodeAttention job) {
  using Reader = CacheReader<kHeadSize>;
  using Vector = Head<kHeadSize>;
  auto& shared = *dynamic_shared<SharedMemory<kHeadSize>>();
  const int warp = warp_index();
  const int split = blockIdx.x;
  const RowRun row = job.runs[blockIdx.z];
  const int position = row.first_position;
  const int begin = first_visible(job, position);
  const int aligned_begin = begin / Reader::kPositions * Reader::kPositions;
  const int splits = splits_of(job, position);
  if (split >= splits) {
    return;
  }
  const int kv_head = blockIdx.y / job.blocks_of_group();
  const int place_in_group = blockIdx.y % job.blocks_of_group() * kHeadsOfBlock + warp;
  const int head = kv_head * job.group() + min(place_in_group, job.group() - 1);
  const auto keys_at = [&](int wanted) {
    return cached_key<kHeadSize>(job, row.slot, kv_head, min(wanted, position));
  };

  Reader reader(begin, position);
  const int stride = splits * kWarps * Reader::kPositions;
  int first = aligned_begin + (split * kWarps + warp) * Reader::kPositions;
  const Bf16* keys = keys_at(first);
  Bf16* new_key = keys_at(position);
  reader.load_keys(keys, first);
  reader.load_values(keys, first);
  keys = keys_at(first + stride);
  const Vector query_gain = Vector::gain_of(job.query_norm);
  const Vector key_gain = Vector::gain_of(job.key_norm);
  const float sink = job.sinks == nullptr ? -INFINITY : job.sinks[head] * kLog2E;
  const float scale = score_scale(job, position);
  start_next_kernel();
  wait_for_inputs();

  Vector query = Vector::of_row(job, row.first_row, head);
  Vector key = Vector::of_row(job, row.first_row, job.heads + kv_head);
  const Vector value = Vector::of_row(job, row.first_row, job.heads + job.kv_heads + kv_head);
  const Vector gate = job.is_gated
                          ? Vector::of_row(job, row.first_row, job.heads + 2 * job.kv_heads + head)
                          : Vector{};
  const auto rotation = Vector::rotation_of(job, row.first_row);
  if (job.query_norm.gain != nullptr) {
    query.normalize(query_gain, job.query_norm.epsilon);
    key.normalize(key_gain, job.key_norm.epsilon);
  }
  query.rotate(rotation);
  key.rotate(rotation);
  query.store(shared.queries[warp]);
  __syncthreads();

  // The new token and the sink never pass through the cache: they start the first split's result.
  Partial<kHeadSize> result;
  if (split == 0) {
    result = {value, query.dot(key) * scale, 1};
    result.add_sink(sink);
    if (place_in_group == 0) {
      key.store(new_key);
      value.store(new_key + kPageTokens * kHeadSize);
    }
  }
#pragma unroll 1
  for (; first < position; first += stride) {
    const Bf16* keys_after_next = keys_at(first + 2 * stride);
    reader.score(shared.queries[lane_index() / 4], scale, first);
    reader.load_keys(keys, first + stride);
    reader.add_values();
    reader.load_values(keys, first + stride);
    keys = keys_after_next;
  }
  reader.store(shared.partials[warp]);
  __syncthreads();
  result.merge(shared.partials, warp);

  if (place_in_group >= job.group()) {
    return;
  }
  if (job.splits > 1) {
    StoredPartial<kHeadSize>& own = partials_of<kHeadSize>(job, blockIdx.z, head)[split];
    result.weighted.store(own.weighted);
    if (lane_index() == 0) {
      own.top = result.top;
      own.sum = result.sum;
    }
    return;
  }
  result.weighted.scale(__fdividef(1, result.sum));
  if (job.is_gated) {
#pragma unroll
    for (int i = 0; i < Vector::kValues; ++i) {
      result.weighted.values[i] *= sigmoid(gate.values[i]);
    }
  }
  result.weighted.store(job.mixed + (row.first_row * job.heads + head) * kHeadSize);
}

}  // namespace

void launch_kernel(Queue& queue, const DecodeAttention& job, const LaunchShape& shape) {
  with_head_size(job.head_size, [&](auto size) {
    constexpr int kHeadSize = decltype(size)::value;
    queue.launch(decode_attention_kernel<kHeadSize>,
                 {shape.blocks, shape.threads, sizeof(SharedMemory<kHeadSize>)}, job);
  });
}

}  // namespace moerun::gpu
