#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/cpu/arena.h"
#include "backend/cpu/kernels.h"
#include "model/description.h"

namespace moerun::cpu {

// Where a sequence's positions live.
struct CacheView {
  int slot = 0;
  const int* pages = nullptr;
};

// One layer's keys and values in bf16. A head's page is two small matrices in the panels of
// kernels.h, so attention is made of the same products as float weights are: the keys have a row
// for each position, and the values a column.
class KeyValueCache {
 public:
  static constexpr Format kFormat = Format::floats(FloatType::bf16);

  KeyValueCache(const Attention& attention, const Capacity& capacity, Arena& arena)
      : KeyValueCache(attention, capacity) {
    elements_ = arena.allocate<std::uint16_t>(size());
  }

  static std::int64_t bytes(const Attention& attention, const Capacity& capacity) {
    return KeyValueCache(attention, capacity).size() * bytes_of(kFormat.type);
  }

  void store(const CacheView& view, int position, int head, const float* key, const float* value) {
    const int index = position % kPageTokens;
    std::uint16_t* const keys = page(view, position / kPageTokens, head);
    std::uint16_t* const values = keys + page_size_ / 2;
    for (int element = 0; element < head_size_; ++element) {
      keys[offset(index, element, head_size_)] = to_bf16(key[element]);
      values[offset(element, index, kPageTokens)] = to_bf16(value[element]);
    }
  }

  void copy_ring(int from, int to) {
    const std::int64_t ring = page_size_ * heads_ * layout_.ring_pages;
    std::copy_n(elements_ + from * ring, ring, elements_ + to * ring);
  }

  void copy_page(int from, int to) {
    const std::int64_t all_heads = layout_.ring_pages > 0 ? 0 : page_size_ * heads_;
    std::copy_n(elements_ + from * all_heads, all_heads, elements_ + to * all_heads);
  }

  // The panel that starts at this position of the sequence's index-th page.
  [[nodiscard]] Panel keys(const CacheView& view, int index, int head, int position) const {
    return as_panel(page(view, index, head) + offset(position, 0, head_size_));
  }

  // The panel that starts at this element of the page's values.
  [[nodiscard]] Panel values(const CacheView& view, int index, int head, int element) const {
    return as_panel(page(view, index, head) + page_size_ / 2 + offset(element, 0, kPageTokens));
  }

 private:
  KeyValueCache(const Attention& attention, const Capacity& capacity)
      : layout_(layer_cache(attention.reach(), capacity)),
        heads_(attention.kv_heads),
        head_size_(attention.head_size),
        page_size_(2 * kPageTokens * round_up(head_size_, kPanelRows)) {}

  static int offset(unsigned row, int column, int columns) {
    return (row / kPanelRows * columns + column) * kPanelRows +
           panel_slot(kFormat.type, row % kPanelRows);
  }

  // A page is too short to gain from strands that lie apart, so its columns are in order.
  static Panel as_panel(std::uint16_t* elements) {
    constexpr int kColumnBytes = kPanelRows * sizeof *elements;
    return {reinterpret_cast<std::uint8_t*>(elements), kColumnBytes, kFloatStrands * kColumnBytes};
  }

  [[nodiscard]] std::int64_t size() const { return page_size_ * heads_ * layout_.pages; }

  [[nodiscard]] std::uint16_t* page(const CacheView& view, int index, int head) const {
    const std::int64_t number = layout_.page(view.pages, view.slot, index);
    return elements_ + (number * heads_ + head) * page_size_;
  }

  LayerCache layout_;
  int heads_;
  int head_size_;
  std::int64_t page_size_;  // Of one head's keys and values, in elements.
  std::uint16_t* elements_ = nullptr;
};

}  // namespace moerun::cpu
