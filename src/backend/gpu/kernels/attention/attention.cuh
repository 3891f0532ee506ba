// What decode and prefill attention share.
#pragma once

#include <type_traits>

#include "backend/gpu/kernels/attention/attention.h"
#include "backend/gpu/kernels/common/fours.cuh"
#include "backend/gpu/runtime.h"

namespace moerun::gpu {

// Below every real score, yet finite, so that the difference of two maxima is never NaN.
constexpr float kNoScore = -1e30F;

// The key of a position. Its value is kPageTokens * kHeadSize elements on.
template <int kHeadSize>
__device__ inline Bf16* cached_key(const AttentionBlock& block, int slot, int kv_head,
                                   int position) {
  const int* table = block.page_tables + slot * block.table_stride;
  const std::int64_t page = block.layout.page(table, slot, position / kPageTokens);
  const std::int64_t head = page * block.kv_heads + kv_head;
  return block.cache + (head * 2 * kPageTokens + position % kPageTokens) * kHeadSize;
}

__device__ inline int first_visible(const AttentionBlock& block, int position) {
  if (block.segment > 0) {
    return position - position % block.segment;
  }
  return block.window > 0 ? max(0, position + 1 - block.window) : 0;
}

// What turns a product of a query and a key into a score, in units of log2.
__device__ inline float score_scale(const AttentionBlock& block, int position) {
  const int periods = block.temperature == 0 ? 0 : (position + 1) / block.temperature_period;
  return block.scale * kLog2E * (1 + block.temperature * __logf(1 + periods));
}

// `index` counts query heads, key heads, value heads and then gates.
template <int kHeadSize>
__device__ inline const float* projected_head(const AttentionBlock& block, int row, int index) {
  return block.projected +
         (static_cast<std::int64_t>(row) * block.projected_heads() + index) * kHeadSize;
}

// A softmax over some positions, not yet divided by its sum, as it lies in memory.
template <int kHeadSize>
struct alignas(16) StoredPartial {
  float weighted[kHeadSize];
  float top;
  float sum;
};

// The splits that a row fills. Blocks of the others return at once.
__device__ inline int splits_of(const AttentionRuns& job, int position) {
  const int cached = position - first_visible(job, position);
  return max(1, min(ceil_div(cached, kSplitPositions), job.splits));
}

template <int kHeadSize>
__device__ inline StoredPartial<kHeadSize>* partials_of(const AttentionRuns& job, int row,
                                                        int head) {
  return reinterpret_cast<StoredPartial<kHeadSize>*>(job.partials) +
         (row * job.heads + head) * job.splits;
}

// Four columns of a partial.
struct MergedFour {
  float4 weighted;
  float top;
  float sum;
};

// A sink's score takes a share of the softmax and adds no value.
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
template <int kHeadSize>
__device__ inline float4 gate_of(const AttentionBlock& block, int row, int head, int column) {
  const float* gates =
      projected_head<kHeadSize>(block, row, block.heads + 2 * block.kv_heads + head);
  return block.is_gated ? sigmoid(load_four(gates + column)) : float4{1, 1, 1, 1};
}

// One head across a warp. A lane holds both elements of each RoPE pair that it turns.
template <int kHeadSize>
struct Head {
  static constexpr int kPairs = kHeadSize / 2 / kWarpLanes;
  static constexpr int kValues = 2 * kPairs;
  float values[kValues] = {};

  __device__ static int element(int i) {
    return i / kPairs * kHeadSize / 2 + lane_index() * kPairs + i % kPairs;
  }

  struct alignas(4 * kPairs) Floats {
    float values[kPairs];
  };
  struct alignas(2 * kPairs) Rounded {
    Bf16 values[kPairs];
  };
  struct alignas(8 * kPairs) Rotation {
    Turn turns[kPairs];
  };

  __device__ static Head load(const float* from) {
    Head head;
#pragma unroll
    for (int first = 0; first < kValues; first += kPairs) {
      const Floats part = *reinterpret_cast<const Floats*>(from + element(first));
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        head.values[first + i] = part.values[i];
      }
    }
    return head;
  }

  __device__ static Head of_row(const AttentionBlock& block, int row, int index) {
    return load(projected_head<kHeadSize>(block, row, index));
  }

  __device__ static Head gain_of(const DeviceNorm& norm) {
    return norm.gain == nullptr ? Head{} : load(norm.gain);
  }

  __device__ static Rotation rotation_of(const AttentionBlock& block, int row) {
    if (block.turns == nullptr) {
      Rotation none;
#pragma unroll
      for (Turn& turn : none.turns) {
        turn = {1, 0};
      }
      return none;
    }
    return reinterpret_cast<const Rotation*>(block.turns + row * block.turn_stride)[lane_index()];
  }

  __device__ float dot(const Head& other) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      sum += values[i] * other.values[i];
    }
    return sum_lanes(sum);
  }

  __device__ void scale(float factor) {
#pragma unroll
    for (float& value : values) {
      value *= factor;
    }
  }

  __device__ void add(float weight, const Head& other) {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      values[i] += weight * other.values[i];
    }
  }

  __device__ void normalize(const Head& gain, float epsilon) {
    const float factor = rsqrtf(dot(*this) * (1.0F / kHeadSize) + epsilon);
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      values[i] *= factor * gain.values[i];
    }
  }

  __device__ void rotate(const Rotation& rotation) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const Turn turn = rotation.turns[i];
      const float first = values[i];
      values[i] = first * turn.cosine - values[kPairs + i] * turn.sine;
      values[kPairs + i] = values[kPairs + i] * turn.cosine + first * turn.sine;
    }
  }

  __device__ void store(float* to) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      to[element(i)] = values[i];
    }
  }

  __device__ void store(Bf16* to) const {
#pragma unroll
    for (int first = 0; first < kValues; first += kPairs) {
      Rounded part;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        part.values[i] = round_to_bf16(values[first + i]);
      }
      *reinterpret_cast<Rounded*>(to + element(first)) = part;
    }
  }
};

// Calls `use` with the head size as a constant. This is the list of instantiations.
template <class Use>
void with_head_size(int head_size, const Use& use) {
  if (head_size == 64) {
    use(std::integral_constant<int, 64>{});
  } else if (head_size == 128) {
    use(std::integral_constant<int, 128>{});
  } else {
    use(std::integral_constant<int, 256>{});
  }
}

}  // namespace moerun::gpu
