// The rule of the q8 cache, on the host.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "backend/cache_codes.h"

namespace moerun {

// Up to kCacheGroup elements of a head, from `first` on.
template <class Float>
std::span<Float> cache_group(std::span<Float> head, std::size_t first) {
  return head.subspan(first, std::min<std::size_t>(kCacheGroup, head.size() - first));
}

// `queries` are all those of the key's KV head, spread like it: [group, head_size].
inline std::vector<float> guide_of(std::span<const float> queries, std::size_t head_size) {
  std::vector<float> guide(head_size);
  const std::size_t end = std::min(queries.size(), kGuidingQueries * head_size);
  for (std::size_t first = 0; first < end; first += head_size) {
    std::ranges::transform(guide, queries.subspan(first, head_size), guide.begin(), std::plus());
  }
  return guide;
}

// A NaN in the group makes it one too. `guide` is the same part of a key's, and a value has none.
inline float group_scale(std::span<const float> group, std::span<const float> guide = {}) {
  float largest = 0;
  for (const float value : group) {
    largest = std::isnan(value) ? value : std::max(largest, std::abs(value));
  }
  std::array<float, kTriedScales> scales{};
  std::array<float, kTriedScales> inverses{};
  std::array<float, kTriedScales> errors{};
  std::array<float, kTriedScales> along_guide{};
  for (int attempt = 0; attempt < kTriedScales; ++attempt) {
    scales[attempt] = cache_scale(largest, attempt);
    inverses[attempt] = 1 / scales[attempt];
  }
  for (std::size_t index = 0; index < group.size(); ++index) {
    const float direction = guide.empty() ? 0 : guide[index];
    for (int attempt = 0; attempt < kTriedScales; ++attempt) {
      const float error = cache_error(group[index], scales[attempt], inverses[attempt]);
      errors[attempt] += error * error;
      along_guide[attempt] += error * direction;
    }
  }
  const float weight =
      guide_weight(std::inner_product(guide.begin(), guide.end(), guide.begin(), 0.0F));
  for (int attempt = 0; attempt < kTriedScales; ++attempt) {
    errors[attempt] += weight * along_guide[attempt] * along_guide[attempt];
  }
  return scales[std::ranges::min_element(errors) - errors.begin()];
}

// A few elements of a key are far larger than the rest, and would set the scale of their group.
// This rotation, Hadamard's, spreads them over the head. Queries get it too, so scores are the
// same.
inline void spread_head(std::span<float> head) {
  const std::size_t block = std::size_t{1} << std::countr_zero(head.size());
  for (std::size_t half = 1; half < block; half *= 2) {
    for (std::size_t first = 0; first < head.size(); first += 2 * half) {
      for (std::size_t index = first; index < first + half; ++index) {
        const float difference = head[index] - head[index + half];
        head[index] += head[index + half];
        head[index + half] = difference;
      }
    }
  }
  const float factor = 1 / std::sqrt(static_cast<float>(block));
  for (float& value : head) {
    value *= factor;
  }
}

// A value is spread within its groups alone, which gains as much. The rotation is its own inverse,
// so it also turns attention's result back.
inline void spread_groups(std::span<float> head) {
  for (std::size_t first = 0; first < head.size(); first += kCacheGroup) {
    spread_head(cache_group(head, first));
  }
}

}  // namespace moerun
