#pragma once

#include <cstdint>
#include <span>

#include "backend/cpu/key_value_cache.h"

namespace moerun::cpu {

// One head's page of the q8 cache. Its codes lie as the elements of a bf16 page do, so widening
// reads and writes in order.
class CodedPage {
 public:
  CodedPage(std::uint16_t* memory, int head_size);

  // In units of two bytes.
  static int size(int head_size);

  void store(int row, const float* key, const float* value, std::span<const float> guide) const;

  void widen(const KeyValueCache::Page& out) const;
  void widen_row(int row, const KeyValueCache::Page& out, int out_row) const;

 private:
  [[nodiscard]] std::uint16_t& key_scale(int row, int element) const;
  [[nodiscard]] std::uint16_t& value_scale(int row, int element) const;

  int head_size_;
  int groups_;
  std::uint16_t* key_scales_;    // [groups, kPageTokens], the rows in a panel's order.
  std::uint16_t* value_scales_;  // [groups, kPageTokens]
  std::int8_t* key_codes_;
  std::int8_t* value_codes_;
};

}  // namespace moerun::cpu
