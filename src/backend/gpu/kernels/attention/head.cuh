#pragma once

#include "backend/gpu/kernels/attention/attention.cuh"

namespace moerun::gpu {

// One head across a warp. A lane holds both elements of each RoPE pair that it turns.
template <int kHeadSize>
struct Head {
  static constexpr int kPairs = kHeadSize / 2 / kWarpLanes;
  static constexpr int kValues = 2 * kPairs;
  static constexpr int kGroupLanes = kCacheGroup / kPairs;
  float values[kValues] = {};

  __device__ static int element(int i) {
    return i / kPairs * kHeadSize / 2 + lane_index() * kPairs + i % kPairs;
  }

  // A lane's adjacent elements, as they lie in memory.
  template <class Element>
  struct alignas(sizeof(Element) * kPairs) Run {
    Element values[kPairs];
  };
  struct alignas(8 * kPairs) Rotation {
    Turn turns[kPairs];
  };

  template <class Element>
  __device__ static Head load(const Element* from) {
    Head head;
#pragma unroll
    for (int first = 0; first < kValues; first += kPairs) {
      const auto part = *reinterpret_cast<const Run<Element>*>(from + element(first));
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        head.values[first + i] = value_of(part.values[i]);
      }
    }
    return head;
  }

  __device__ static Head of_row(const AttentionBlock& block, int row, int index) {
    return load(projected_head(block, row, index));
  }

  __device__ static Head gain_of(const DeviceNorm& norm) {
    return norm.gain == nullptr ? Head{} : load(norm.gain);
  }

  // Before RoPE.
  __device__ static Head normed_query(const AttentionBlock& block, int row, int head) {
    Head query = of_row(block, row, head);
    if (block.query_norm.gain != nullptr) {
      query.normalize(gain_of(block.query_norm), block.query_norm.epsilon);
    }
    return query;
  }

  // `turns` are those of the row.
  __device__ static Rotation rotation_of(const AttentionBlock& block, const Turn* turns) {
    if (block.turns == nullptr) {
      Rotation none;
#pragma unroll
      for (Turn& turn : none.turns) {
        turn = {1, 0};
      }
      return none;
    }
    return reinterpret_cast<const Rotation*>(turns)[lane_index()];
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

  // For the queries and keys of a q8 cache.
  template <class Layout>
  __device__ void spread_for() {
    if constexpr (Layout::kIsQuantized) {
      spread<kValues - 1, kWarpLanes>(values);
    }
  }

  // For its values, and for their weighted sum: spread_groups, of host_cache_codes.h.
  template <class Layout>
  __device__ void spread_groups_for() {
    if constexpr (Layout::kIsQuantized) {
      spread<kPairs - 1, kGroupLanes>(values);
    }
  }

  __device__ void store(float* to) const {
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      to[element(i)] = values[i];
    }
  }

  template <class Number>
  __device__ void store(Number* to) const {
#pragma unroll
    for (int first = 0; first < kValues; first += kPairs) {
      *reinterpret_cast<Run<Number>*>(to + element(first)) = rounded<Number>(first);
    }
  }

  // `page` is the start of its KV head's keys or values there. Only a q8 key has a guide.
  template <class Layout>
  __device__ void store_in(std::uint8_t* page, int place, bool is_key,
                           const Head& guide = {}) const {
#pragma unroll
    for (int first = 0; first < kValues; first += kPairs) {
      const unsigned at = element(first);
      std::uint8_t* vector = page + Layout::vector_offset(place, at / 8);
      if constexpr (Layout::kIsQuantized) {
        const float scale = group_scale(first, guide);
        Codes codes;
#pragma unroll
        for (int i = 0; i < kPairs; ++i) {
          codes.values[i] = static_cast<int>(cache_code(values[first + i], scale) + kCodeOffset);
        }
        *reinterpret_cast<Codes*>(vector + at % 8) = codes;
        if (at % kCacheGroup == 0) {
          using Number = typename Layout::KeyNumber;
          const auto of_key = static_cast<std::uint16_t>(round_to<Number>(scale * kCodeOffset));
          *reinterpret_cast<std::uint16_t*>(page + Layout::scale_offset(place, at / kCacheGroup)) =
              is_key ? of_key : round_to_bf16(scale * kCodeOffset);
        }
      } else {
        *reinterpret_cast<Run<Bf16>*>(vector + at % 8 * sizeof(Bf16)) = rounded<Bf16>(first);
      }
    }
  }

 private:
  static constexpr float kLargestF16 = 65504;

  struct alignas(kPairs) Codes {
    std::uint8_t values[kPairs];
  };

  template <class Number>
  __device__ Run<Number> rounded(int first) const {
    Run<Number> part;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      // An infinite query could give scores of minus infinity, which would pass for masked ones.
      const bool overflows = std::is_same_v<Number, F16> && fabsf(values[first + i]) > kLargestF16;
      part.values[i] = round_to<Number>(overflows ? NAN : values[first + i]);
    }
    return part;
  }

  __device__ float group_scale(int first, const Head& guide) const {
    float largest = 0;
    float squares_of_guide = 0;
#pragma unroll
    for (int i = first; i < first + kPairs; ++i) {
      largest = fmaxf(largest, fabsf(values[i]));
      squares_of_guide += guide.values[i] * guide.values[i];
    }
    largest = max_lanes<1, kGroupLanes>(largest);
    const float weight = guide_weight(sum_lanes<1, kGroupLanes>(squares_of_guide));
    float best = 0;
    float least = 0;
#pragma unroll
    for (int attempt = 0; attempt < kTriedScales; ++attempt) {
      const float scale = cache_scale(largest, attempt);
      float squares = 0;
      float along_guide = 0;
#pragma unroll
      for (int i = first; i < first + kPairs; ++i) {
        const float error = cache_error(values[i], scale, fast_reciprocal(scale));
        squares += error * error;
        along_guide += error * guide.values[i];
      }
      along_guide = sum_lanes<1, kGroupLanes>(along_guide);
      squares = sum_lanes<1, kGroupLanes>(squares) + weight * along_guide * along_guide;
      if (attempt == 0 || squares < least) {
        best = scale;
        least = squares;
      }
    }
    return best;
  }
};

}  // namespace moerun::gpu
