#include "backend/cpu/coded_page.h"

#include <algorithm>
#include <bit>

#include "backend/host_cache_codes.h"

namespace moerun::cpu {
namespace {

// So a column of a panel of values has one scale.
static_assert(kCacheGroup == kPanelRows);

// Rounds ties away from zero, which takes no branch. A NaN has no low bits to carry from.
std::uint16_t widened(std::int8_t code, std::uint16_t scale) {
  const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(code) * from_bf16(scale));
  return static_cast<std::uint16_t>((bits + 0x8000) >> 16);
}

}  // namespace

CodedPage::CodedPage(std::uint16_t* memory, int head_size)
    : head_size_(head_size),
      groups_(ceil_div(head_size, kCacheGroup)),
      key_scales_(memory),
      value_scales_(key_scales_ + groups_ * kPageTokens),
      key_codes_(reinterpret_cast<std::int8_t*>(value_scales_ + groups_ * kPageTokens)),
      value_codes_(key_codes_ + groups_ * kCacheGroup * kPageTokens) {}

int CodedPage::size(int head_size) {
  return kPageTokens * cached_head_bytes(round_up(head_size, kCacheGroup), CacheType::q8);
}

std::uint16_t& CodedPage::key_scale(int row, int element) const {
  return key_scales_[element / kCacheGroup * kPageTokens + cache_offset(row, 0, 1)];
}

std::uint16_t& CodedPage::value_scale(int row, int element) const {
  return value_scales_[element / kCacheGroup * kPageTokens + row];
}

void CodedPage::store(int row, const float* key, const float* value,
                      std::span<const float> guide) const {
  for (int first = 0; first < head_size_; first += kCacheGroup) {
    const float of_key =
        group_scale(cache_group(std::span(key, head_size_), first), cache_group(guide, first));
    const float of_value = group_scale(cache_group(std::span(value, head_size_), first));
    key_scale(row, first) = to_bf16(of_key);
    value_scale(row, first) = to_bf16(of_value);
    for (int element = first; element < std::min(first + kCacheGroup, head_size_); ++element) {
      key_codes_[cache_offset(row, element, head_size_)] =
          static_cast<std::int8_t>(cache_code(key[element], of_key));
      value_codes_[cache_offset(element, row, kPageTokens)] =
          static_cast<std::int8_t>(cache_code(value[element], of_value));
    }
  }
}

void CodedPage::widen(const KeyValueCache::Page& out) const {
  for (int row = 0; row < kPageTokens; row += kPanelRows) {
    for (int element = 0; element < head_size_; ++element) {
      const int column = cache_offset(row, element, head_size_);
      const std::int8_t* const codes = key_codes_ + column;
      std::transform(codes, codes + kPanelRows, &key_scale(row, element), out.key_elements + column,
                     widened);
    }
  }
  for (int column = 0; column < groups_ * kPageTokens; ++column) {
    const std::int8_t* const codes = value_codes_ + column * kPanelRows;
    std::transform(
        codes, codes + kPanelRows, out.value_elements + column * kPanelRows,
        [scale = value_scales_[column]](std::int8_t code) { return widened(code, scale); });
  }
}

void CodedPage::widen_row(int row, const KeyValueCache::Page& out, int out_row) const {
  for (int element = 0; element < head_size_; ++element) {
    out.key_elements[cache_offset(out_row, element, head_size_)] =
        widened(key_codes_[cache_offset(row, element, head_size_)], key_scale(row, element));
    out.value_elements[cache_offset(element, out_row, kPageTokens)] =
        widened(value_codes_[cache_offset(element, row, kPageTokens)], value_scale(row, element));
  }
}

}  // namespace moerun::cpu
