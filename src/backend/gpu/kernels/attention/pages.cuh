// How one KV head's keys lie in a page. Its values follow them, and lie alike.
//
// Both types are sheets of [kPageTokens, 64 elements], read in vectors of eight elements. A bf16
// sheet is swizzled as the tensor cores want it in shared memory, so a plain copy brings it there.
// q8 has a byte for each element, its code + 128, and after the sheets come the scales, times 128,
// as [kPageTokens, groups]: f16 for keys, and bf16 for values. A head that is wider than
// kWidestWholeHead lies as several of those.
#pragma once

#include "backend/gpu/kernels/attention/attention.h"
#include "backend/gpu/kernels/common/fours.cuh"
#include "backend/gpu/kernels/common/pairs.cuh"

namespace moerun::gpu {

constexpr int kSheetColumns = 64;
constexpr int kSheetVectors = kSheetColumns / 8;
constexpr int kSheetRowBytes = kSheetColumns * sizeof(Bf16);
constexpr float kCodeOffset = 128;

template <int kSize, CacheType kType>
struct PageLayout {
  static constexpr int kHeadSize = kSize;
  static constexpr bool kIsQuantized = kType == CacheType::q8;
  static constexpr int kSheets = kHeadSize / kSheetColumns;
  static constexpr int kBytes = kPageTokens * cached_head_bytes(kHeadSize, kType);
  // Of a key's scale, and of keys and queries on tensor cores. With q8, rounding both to bf16 would
  // nearly double the variance of a score's error. An element past 60,000 may make the result NaN.
  using KeyNumber = std::conditional_t<kIsQuantized, F16, Bf16>;
  using Part = PageLayout<std::min(kSize, kWidestWholeHead), kType>;
  static constexpr int kParts = ceil_div(kSize, kWidestWholeHead);

  // `place` is a position within the page.
  __device__ static int vector_offset(int place, int vector) {
    if constexpr (kParts > 1) {
      constexpr int kVectors = Part::kHeadSize / 8;
      return vector / kVectors * Part::kBytes + Part::vector_offset(place, vector % kVectors);
    }
    const int row = vector / kSheetVectors * kPageTokens + place;
    const int in_row = vector % kSheetVectors;
    return kIsQuantized ? row * kSheetColumns + in_row * 8
                        : (row - place) * kSheetRowBytes + swizzled_offset(place, in_row);
  }

  __device__ static int scale_offset(int place, int group) {
    if constexpr (kParts > 1) {
      constexpr int kGroups = Part::kHeadSize / kCacheGroup;
      return group / kGroups * Part::kBytes + Part::scale_offset(place, group % kGroups);
    }
    return kPageTokens * kHeadSize + (place * (kHeadSize / kCacheGroup) + group) * sizeof(Bf16);
  }

  __device__ static std::uint8_t* keys_of_page(const AttentionBlock& block, int page, int kv_head) {
    return block.cache + std::int64_t{page * block.kv_heads + kv_head} * (2 * kBytes);
  }

  // That has this position.
  __device__ static int page_of(const AttentionBlock& block, int slot, unsigned position) {
    const int* table = block.page_tables + slot * block.table_stride;
    return block.layout.page(table, slot, position / kPageTokens);
  }

  __device__ static std::uint8_t* keys(const AttentionBlock& block, int slot, int kv_head,
                                       int position) {
    return keys_of_page(block, page_of(block, slot, position), kv_head);
  }
};

// Four elements of a q8 head. `scale` is as it is stored.
__device__ inline float4 widen_codes(std::uint32_t codes, float scale) {
  const auto widen = [&](int i) { return (codes >> 8 * i & 0xff) * (1 / kCodeOffset) - 1; };
  return float4{widen(0), widen(1), widen(2), widen(3)} * scale;
}

#if MOERUN_PTX
// Eight, as numbers of their scale's kind.
template <class Number>
__device__ inline uint4 widen_codes_to_pairs(uint2 codes, std::uint32_t scale_pair) {
  const auto widen = [&](std::uint32_t word, int selector) {
    if constexpr (std::is_same_v<Number, F16>) {
      constexpr std::uint32_t kEight = 0x48;  // With a byte below it, this is 8 + byte / 128.
      constexpr std::uint32_t kMinusNines = 0xc880c880;
      return add_multiply_f16_pairs(__byte_perm(word, kEight, selector), kMinusNines, scale_pair);
    } else {
      // A byte alone is byte * 2^-133.
      const std::uint32_t unit = multiply_add_pairs(__byte_perm(word, 0, selector),
                                                    constant_pair(0x1p126F), constant_pair(-1));
      return multiply_pairs(unit, scale_pair);
    }
  };
  return {widen(codes.x, 0x4140), widen(codes.x, 0x4342), widen(codes.y, 0x4140),
          widen(codes.y, 0x4342)};
}
#endif

// Calls `use` with the block's PageLayout. This is the list of instantiations.
template <int kWidest, CacheType kType, class Use>
void with_layout(const AttentionBlock& block, const Use& use) {
  if (block.head_size == kWidest) {
    use(PageLayout<kWidest, kType>{});
  } else if constexpr (kWidest > kSheetColumns) {
    with_layout<kWidest / 2, kType>(block, use);
  }
}

template <int kWidest, class Use>
void with_layout(const AttentionBlock& block, const Use& use) {
  if (block.cache_type == CacheType::q8) {
    with_layout<kWidest, CacheType::q8>(block, use);
  } else {
    with_layout<kWidest, CacheType::bf16>(block, use);
  }
}

}  // namespace moerun::gpu
