// Attention for one row. A block reads a KV head once for up to eight query heads: they are the
// eight columns of the tensor cores' product, and 16 positions are its rows. Cached keys and values
// go straight into registers.
#pragma once

#include "backend/gpu/kernels/attention/head.cuh"
#include "backend/gpu/kernels/common/ptx.cuh"

namespace moerun::gpu {

constexpr int kProductPositions = 16;

// A lane's part of one cached head: every kStep-th vector, from one of the first kStep on.
template <class Layout, class Number, int kStep>
class CachedVectors {
 public:
  static constexpr int kCount = Layout::kHeadSize / 8 / kStep;

  // A position that is not seen may hold another sequence's leavings, which may not be finite. So
  // it keeps what was loaded before, or zeros.
  __device__ void load(const std::uint8_t* page, const CachedPlace& at, unsigned first) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int in_sheet = i * kStep % kSheetVectors;
      const std::uint8_t* from = page + Layout::vector_offset(at.place, first + in_sheet);
      load_if(at.is_seen, from, Layout::vector_offset(8 * at.octets, i * kStep - in_sheet),
              stored_[i]);
    }
    if constexpr (Layout::kIsQuantized) {
      const std::uint8_t* from = page + Layout::scale_offset(at.place + 8 * at.octets, 0);
      load_if(at.is_seen, from, 0, scales_);
    }
  }

  __device__ uint4 pairs(int i, unsigned first) const {
    if constexpr (Layout::kIsQuantized) {
      const std::uint32_t of_sheet =
          reinterpret_cast<const std::uint32_t*>(&scales_)[i * kStep / kSheetVectors];
      const bool is_second = (first + i * kStep) % kSheetVectors >= kCacheGroup / 8;
      return widen_codes_to_pairs<Number>(stored_[i],
                                          __byte_perm(of_sheet, 0, is_second ? 0x3232 : 0x1010));
    } else {
      return stored_[i];
    }
  }

 private:
  using Stored = std::conditional_t<Layout::kIsQuantized, uint2, uint4>;
  // A word for each sheet.
  using Scales = std::conditional_t<Layout::kSheets == 1, std::uint32_t,
                                    std::conditional_t<Layout::kSheets == 2, uint2, uint4>>;

  Stored stored_[kCount] = {};
  Scales scales_ = {};
};

// A StoredPartial, across a warp.
template <int kHeadSize>
struct Partial {
  Head<kHeadSize> weighted;
  float top = kNoScore;
  float sum = 0;

  // It loads all before it uses any.
  template <int kCount>
  __device__ static Partial merge(const StoredPartial<kHeadSize> (&stored)[kCount][kHeadsOfBlock],
                                  int head) {
    Partial parts[kCount];
    Partial merged;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const StoredPartial<kHeadSize>& part = stored[i][head];
      parts[i] = {Head<kHeadSize>::load(part.weighted), part.top, part.sum};
      merged.top = fmaxf(merged.top, parts[i].top);
    }
#pragma unroll
    for (const Partial& part : parts) {
      const float weight = fast_exp2(part.top - merged.top);
      merged.weighted.add(weight, part.weighted);
      merged.sum += weight * part.sum;
    }
    return merged;
  }

  __device__ void store(StoredPartial<kHeadSize>& out) const {
    weighted.store(out.weighted);
    if (lane_index() == 0) {
      out.top = top;
      out.sum = sum;
    }
  }
};

// One warp's pass over cached positions. Lane 4g + t keeps the state of heads 2t and 2t + 1. The
// order of a head's elements within a product is free, so lanes load whole vectors.
template <class Layout>
class CacheReader {
  static constexpr int kHeadSize = Layout::kHeadSize;
  // A warp has 8 KB or more in flight.
  static constexpr int kProducts = std::max(1, (Layout::kIsQuantized ? 256 : 128) / kHeadSize);
  using KeyNumber = typename Layout::KeyNumber;
  using Key = CachedVectors<Layout, KeyNumber, 4>;
  using Value = CachedVectors<Layout, Bf16, 8>;

 public:
  static constexpr int kPositions = kProducts * kProductPositions;

  // Reads positions from `begin` up to, but not including, `end`.
  __device__ CacheReader(int begin, int end) : begin_(begin), count_(end - begin) {}

  // `locate(octets, place)` gives the CachedPlace of each of the next kPositions.
  template <class Locate>
  __device__ void load_keys(const Locate& locate) {
#pragma unroll
    for (int i = 0; i < 2 * kProducts; ++i) {
      const CachedPlace at = locate(i, lane_index() / 4);
      keys_[i].load(at.keys, at, lane_index() % 4);
    }
  }

  template <class Locate>
  __device__ void load_values(const Locate& locate) {
#pragma unroll
    for (int i = 0; i < 4 * kProducts; ++i) {
      const CachedPlace at = locate(i / 2, 2 * (lane_index() % 4) + i % 2);
      values_[i].load(at.keys + Layout::kBytes, at, lane_index() / 4);
    }
  }

  // For positions from `first` on, a multiple of kPositions. `keys` are those of its page.
  __device__ auto in_page(const std::uint8_t* keys, unsigned first) const {
    return [this, keys, first](int octets, int place) {
      return CachedPlace{keys, place_of(first) + place, sees(first + place + 8 * octets), octets};
    };
  }

  // Turns the loaded keys into probabilities. `query` is that of head g, in shared memory.
  __device__ void score(const KeyNumber* query, float scale, int first) {
    float scores[kProducts][4] = {};
    float odd_steps[kProducts][4] = {};
#pragma unroll
    for (int v = 0; v < Key::kCount; ++v) {
      const uint4 q = reinterpret_cast<const uint4*>(query)[4 * v + lane_index() % 4];
#pragma unroll
      for (int product = 0; product < kProducts; ++product) {
        const uint4 upper = keys_[2 * product].pairs(v, lane_index() % 4);
        const uint4 lower = keys_[2 * product + 1].pairs(v, lane_index() % 4);
        mma<KeyNumber>(scores[product], {upper.x, lower.x, upper.y, lower.y}, q.x, q.y);
        mma<KeyNumber>(odd_steps[product], {upper.z, lower.z, upper.w, lower.w}, q.z, q.w);
      }
    }
    float tops[2] = {tops_[0], tops_[1]};
#pragma unroll
    for (int i = 0; i < 4 * kProducts; ++i) {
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
    for (int i = 0; i < 2 * kProducts; ++i) {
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
    for (int product = 0; product < kProducts; ++product) {
#pragma unroll
      for (int i = 0; i < kHeadSize / 16; ++i) {
        const auto word = [&](int position) {
          const uint4 vector = values_[4 * product + position].pairs(i / 4, lane_index() / 4);
          return (&vector.x)[i % 4];
        };
        const std::uint32_t a[4] = {
            __byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
            __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)};
        mma(weighted_[i], a, probabilities_[2 * product], probabilities_[2 * product + 1]);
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
  __device__ bool sees(int position) const {
    return static_cast<unsigned>(position - begin_) < count_;
  }

  __device__ static int place_of(unsigned first) {
    return first % kPageTokens / kPositions * kPositions;
  }

  int begin_;
  unsigned count_;
  Key keys_[2 * kProducts];
  Value values_[4 * kProducts];
  std::uint32_t probabilities_[2 * kProducts];
  float weighted_[kHeadSize / 16][4] = {};
  float tops_[2] = {kNoScore, kNoScore};
  float sums_[2] = {};
};

// The query head that a warp prepares and ends. Blocks are [parts of a group, KV heads, pieces].
struct OwnHead {
  __device__ OwnHead(const AttentionBlock& block, int warp)
      : place_in_group(blockIdx.x * kHeadsOfBlock + warp),
        index(blockIdx.y * block.group + min(place_in_group, block.group - 1)) {}

  // `load_gates` is called only if there are any.
  template <class Layout, class LoadGates, int kHeadSize = Layout::kHeadSize>
  __device__ void end(const AttentionBlock& block, const Piece& piece, Partial<kHeadSize> result,
                      float sink, const LoadGates& load_gates, Bf16* mixed) const {
    if (place_in_group >= block.group) {
      return;
    }
    result.weighted.template spread_groups_for<Layout>();
    if (piece.splits > 1) {
      result.store(partial_of<kHeadSize>(block, piece, 0, index));
      return;
    }
    result.weighted.scale(__fdividef(1, result.sum + fast_exp2(sink - result.top)));
    if (block.is_gated) {
      const Head<kHeadSize> gates = load_gates();
#pragma unroll
      for (int i = 0; i < Head<kHeadSize>::kValues; ++i) {
        result.weighted.values[i] *= sigmoid(gates.values[i]);
      }
    }
    result.weighted.store(mixed);
  }

  int place_in_group;  // Warps past the group's end repeat its last head.
  int index;
};

}  // namespace moerun::gpu
