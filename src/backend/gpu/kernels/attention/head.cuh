#pragma once

#include "backend/gpu/kernels/attention/attention.cuh"

namespace moerun::gpu {

// One head across a warp. A lane holds both elements of each RoPE pair that it turns.
template <int kHeadSize>
struct Head {
  static constexpr int kPairs = kHeadSize / 2 / kWarpLanes;
  static constexpr int kValues = 2 * kPairs;
  float values[kValues] = {};

  __device__ static int element(int i) {
    return i / kPairs * kHeadSize / 2 + lane_index() * kPairs + i % kPairs;
  }

  // A lane's adjacent elements, as they lie in memory.
  template <class Element>
  struct alignas(sizeof(Element) * kPairs) Run {
    Element values[kPairs];
  };
  using Rounded = Run<Bf16>;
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
        head.values[first + i] = widen(part.values[i]);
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

  // For the queries and keys of a q8 cache: spread_head, of host_cache_codes.h. Its butterflies may
  // come in any order, so those within a lane come first.
  template <class Layout>
  __device__ void spread_for() {
    if constexpr (Layout::kIsQuantized) {
#pragma unroll
      for (int bit = 1; bit < kValues; bit *= 2) {
#pragma unroll
        for (int i = 0; i < kValues; ++i) {
          if ((i & bit) == 0) {
            const float difference = values[i] - values[i | bit];
            values[i] += values[i | bit];
            values[i | bit] = difference;
          }
        }
      }
#pragma unroll
      for (int bit = 1; bit < kWarpLanes; bit *= 2) {
        const float sign = (lane_index() & bit) == 0 ? 1 : -1;
#pragma unroll
        for (float& value : values) {
          value = fmaf(sign, value, from_partner(value, bit));
        }
      }
      scale(rsqrtf(kHeadSize));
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
      *reinterpret_cast<Rounded*>(to + element(first)) = rounded(first);
    }
  }

  // `page` is the start of its KV head's keys or values there. Only a q8 key has a guide.
  template <class Layout>
  __device__ void store_in(std::uint8_t* page, int place, const Head& guide = {}) const {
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
          *reinterpret_cast<Bf16*>(page + Layout::scale_offset(place, at / kCacheGroup)) =
              round_to_bf16(scale * kCodeOffset);
        }
      } else {
        *reinterpret_cast<Rounded*>(vector + at % 8 * sizeof(Bf16)) = rounded(first);
      }
    }
  }

 private:
  __device__ static float widen(float value) { return value; }
  __device__ static float widen(Bf16 value) { return from_bf16(value); }

  struct alignas(kPairs) Codes {
    std::uint8_t values[kPairs];
  };

  __device__ Rounded rounded(int first) const {
    Rounded part;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      part.values[i] = round_to_bf16(values[first + i]);
    }
    return part;
  }

  __device__ float group_scale(int first, const Head& guide) const {
    constexpr int kLanes = kCacheGroup / kPairs;
    float largest = 0;
    float squares_of_guide = 0;
#pragma unroll
    for (int i = first; i < first + kPairs; ++i) {
      largest = fmaxf(largest, fabsf(values[i]));
      squares_of_guide += guide.values[i] * guide.values[i];
    }
    largest = max_lanes<1, kLanes>(largest);
    const float weight = guide_weight(sum_lanes<1, kLanes>(squares_of_guide));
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
      along_guide = sum_lanes<1, kLanes>(along_guide);
      squares = sum_lanes<1, kLanes>(squares) + weight * along_guide * along_guide;
      if (attempt == 0 || squares < least) {
        best = scale;
        least = squares;
      }
    }
    return best;
  }
};

}  // namespace moerun::gpu
