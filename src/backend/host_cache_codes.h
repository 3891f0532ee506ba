// The rule of the q8 cache, on the host.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <span>

#include "backend/cache_codes.h"

namespace moerun {

// Up to kCacheGroup elements of a head, from `first` on.
template <class Float>
std::span<Float> cache_group(std::span<Float> head, std::size_t first) {
  return head.subspan(first, std::min<std::size_t>(kCacheGroup, head.size() - first));
}

// A NaN in the group makes it one too.
inline float group_scale(std::span<const float> group) {
  float largest = 0;
  for (const float value : group) {
    largest = std::isnan(value) ? value : std::max(largest, std::abs(value));
  }
  std::array<float, kTriedScales> scales{};
  std::array<float, kTriedScales> inverses{};
  std::array<float, kTriedScales> errors{};
  for (int attempt = 0; attempt < kTriedScales; ++attempt) {
    scales[attempt] = cache_scale(largest, attempt);
    inverses[attempt] = 1 / scales[attempt];
  }
  for (const float value : group) {
    for (int attempt = 0; attempt < kTriedScales; ++attempt) {
      const float error = cache_error(value, scales[attempt], inverses[attempt]);
      errors[attempt] += error * error;
    }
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

}  // namespace moerun
