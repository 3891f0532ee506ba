// What the kernels of attention share. Scores are in units of log2.
#pragma once

#include "backend/gpu/kernels/attention/pages.cuh"

namespace moerun::gpu {

// Below every real score, yet finite, so that the difference of two maxima is never NaN.
constexpr float kNoScore = -1e30F;

__device__ inline int first_visible(const AttentionBlock& block, int position) {
  if (block.segment > 0) {
    return position - position % block.segment;
  }
  return block.window > 0 ? max(0, position + 1 - block.window) : min(block.first_seen, position);
}

struct PositionRange {
  int begin;
  int end;
};

// A piece's part of the positions before `end`. Parts are whole strides, counted from a multiple of
// kAlignment, so the first may begin before what the piece's rows see.
template <int kAlignment, int kStride = kAlignment>
__device__ inline PositionRange range_of(const AttentionBlock& block, const Piece& piece, int end) {
  const int begin = first_visible(block, piece.first_position) / kAlignment * kAlignment;
  const int strides = ceil_div(end - begin, kStride);
  const auto start_of = [&](int split) { return begin + strides * split / piece.splits * kStride; };
  return {start_of(piece.split), min(start_of(piece.split + 1), end)};
}

// A piece's part of what a sparse row sees, which is numbered from 0.
template <int kStride>
__device__ inline PositionRange sparse_range_of(const ChosenGroups& chosen, const Piece& piece) {
  const int end = chosen.positions_seen_at(piece.first_position);
  const int strides = ceil_div(end, kStride);
  const auto start_of = [&](int split) { return strides * split / piece.splits * kStride; };
  return {start_of(piece.split), min(start_of(piece.split + 1), end)};
}

// Where a position's key is.
struct CachedPlace {
  const std::uint8_t* keys;  // Of its page and KV head.
  int place;
  bool is_seen;
  int octets = 0;  // Times eight, these add to `place`. As a constant they cost no instruction.
};

// `starts` are those of the row.
template <class Layout>
__device__ inline CachedPlace chosen_place(const AttentionPieces& job, const int* starts,
                                           int kv_head, int index, int end) {
  const int seen = min(index, end - 1);
  const unsigned at =
      starts[seen >> job.chosen.group_bits] + (seen & (job.chosen.group_size() - 1));
  return {Layout::keys_of_page(job, at / kPageTokens, kv_head), static_cast<int>(at % kPageTokens),
          index == seen};
}

// A sink's score takes a share of the softmax and adds no value.
__device__ inline float sink_of(const AttentionBlock& block, int head) {
  return block.sinks == nullptr ? -INFINITY : block.sinks[head];
}

// What turns a product of a query and a key into a score.
__device__ inline float score_scale(const AttentionBlock& block, int position) {
  if (block.temperature == 0) {
    return block.scale * kLog2E;
  }
  const int periods = (position + 1) / block.temperature_period;
  return block.scale * kLog2E * (1 + block.temperature * __logf(1 + periods));
}

__device__ inline const float* projected_head(const AttentionBlock& block, int row, int index) {
  return block.projected + static_cast<std::int64_t>(row) * block.projected_stride +
         index * block.head_size;
}

__device__ inline const float* gates_of(const AttentionBlock& block, int row, int head) {
  return projected_head(block, row, block.first_gate + head);
}

// In `queries` and `mixed`.
__device__ inline int head_offset(const AttentionBlock& block, int row, int head) {
  return (row * block.heads + head) * block.head_size;
}

template <class Layout>
__device__ inline auto* query_of(const AttentionBlock& block, int row, int head) {
  return static_cast<typename Layout::KeyNumber*>(block.queries) + head_offset(block, row, head);
}

// spread_head, of host_cache_codes.h, whose butterflies may come in any order. It mixes the numbers
// of kLanes neighbouring lanes whose indices differ only in kIndexBits.
template <unsigned kIndexBits, int kLanes, int kCount>
__device__ inline void spread(float (&numbers)[kCount]) {
  int width = kLanes;
#pragma unroll
  for (int bit = 1; bit < kCount; bit *= 2) {
    if ((bit & kIndexBits) == 0) {
      continue;
    }
    width *= 2;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i & bit) == 0) {
        const float difference = numbers[i] - numbers[i | bit];
        numbers[i] += numbers[i | bit];
        numbers[i | bit] = difference;
      }
    }
  }
#pragma unroll
  for (int bit = 1; bit < kLanes; bit *= 2) {
    const float sign = (lane_index() & bit) == 0 ? 1 : -1;
#pragma unroll
    for (float& number : numbers) {
      number = fmaf(sign, number, from_partner(number, bit));
    }
  }
#pragma unroll
  for (float& number : numbers) {
    number *= rsqrtf(width);
  }
}

// A softmax over some positions, not yet divided by its sum, as it lies in memory.
template <int kHeadSize>
struct alignas(16) StoredPartial {
  float weighted[kHeadSize];
  float top;
  float sum;
};

template <int kHeadSize>
__device__ inline StoredPartial<kHeadSize>& partial_of(const AttentionBlock& block, int index,
                                                       int head) {
  return reinterpret_cast<StoredPartial<kHeadSize>*>(block.partials)[index * block.heads + head];
}

// `place` counts the piece's rows.
template <int kHeadSize>
__device__ inline StoredPartial<kHeadSize>& partial_of(const AttentionBlock& block,
                                                       const Piece& piece, int place, int head) {
  return partial_of<kHeadSize>(block, piece.first_partial + place * piece.splits + piece.split,
                               head);
}

// Four columns of a partial.
struct MergedFour {
  float4 weighted;
  float top;
  float sum;
};

template <int kColumns, int kCount>
__device__ inline MergedFour merge_partials(const StoredPartial<kColumns> (&parts)[kCount],
                                            int column, float sink = -INFINITY) {
  float top = sink;
#pragma unroll
  for (const auto& part : parts) {
    top = fmaxf(top, part.top);
  }
  MergedFour merged{float4{}, top, fast_exp2(sink - top)};
#pragma unroll
  for (const auto& part : parts) {
    const float weight = fast_exp2(part.top - top);
    merged.weighted = merged.weighted + load_four(part.weighted + column) * weight;
    merged.sum += part.sum * weight;
  }
  return merged;
}

// What multiplies four columns of a head's result.
__device__ inline float4 gate_of(const AttentionBlock& block, int row, int head, int column) {
  return block.is_gated ? sigmoid(load_four(gates_of(block, row, head) + column))
                        : float4{1, 1, 1, 1};
}

}  // namespace moerun::gpu
