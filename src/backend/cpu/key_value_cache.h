#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "backend/cpu/arena.h"
#include "backend/cpu/kernels.h"
#include "model/description.h"

namespace moerun::cpu {

// Where a sequence's positions live.
struct CacheView {
  int slot = 0;
  const int* pages = nullptr;
};

// The positions that a token of sparse attention sees.
struct Choice {
  int group_size = 0;
  int count = 0;
  std::vector<int> groups;  // Rising. The last is the unfinished one.

  [[nodiscard]] int position(int index) const {
    return groups[index / group_size] * group_size + index % group_size;
  }
};

// The place of an element in a small bf16 matrix in the panels of kernels.h.
inline int cache_offset(unsigned row, int column, int columns) {
  return (row / kPanelRows * columns + column) * kPanelRows +
         panel_slot(FloatType::bf16, row % kPanelRows);
}

// A page is too short to gain from strands that lie apart, so its columns are in order.
inline Panel cache_panel(std::uint16_t* elements) {
  constexpr int kColumnBytes = kPanelRows * sizeof *elements;
  return {reinterpret_cast<std::uint8_t*>(elements), kColumnBytes, kFloatStrands * kColumnBytes};
}

// One layer's keys and values in bf16. A head's page is two small matrices in panels, so attention
// is made of the same products as float weights are: the keys have a row for each position, and the
// values a column. A panel mixes 32 positions in every cache line, so a sparse layer keeps its
// positions apart instead, and gathers the chosen ones into such a page. A q8 cache has
// CodedPages, and widens each into such a page as it is read.
class KeyValueCache {
 public:
  static constexpr Format kFormat = Format::floats(FloatType::bf16);

  struct Page {
    std::uint16_t* key_elements;
    std::uint16_t* value_elements;
    int head_size;

    // The panels that start at this position of the page, and at this element of its values.
    [[nodiscard]] Panel keys(int position) const {
      return cache_panel(key_elements + cache_offset(position, 0, head_size));
    }
    [[nodiscard]] Panel values(int element) const {
      return cache_panel(value_elements + cache_offset(element, 0, kPageTokens));
    }
  };

  KeyValueCache(const Attention& attention, const Capacity& capacity, Arena& arena)
      : KeyValueCache(attention, capacity) {
    elements_ = arena.allocate<std::uint16_t>(size());
  }

  static std::int64_t bytes(const Attention& attention, const Capacity& capacity) {
    return KeyValueCache(attention, capacity).size() * bytes_of(kFormat.type);
  }

  [[nodiscard]] bool is_coded() const { return is_coded_; }

  // `queries` are the token's own for this head, which guide the rounding of a coded key.
  void store(const CacheView& view, int position, int head, const float* key, const float* value,
             std::span<const float> queries);

  void copy_ring(int from, int to) {
    const std::int64_t ring = page_size_ * heads_ * layout_.ring_pages;
    std::copy_n(elements_ + from * ring, ring, elements_ + to * ring);
  }

  void copy_page(int from, int to) {
    const std::int64_t all_heads = layout_.ring_pages > 0 ? 0 : page_size_ * heads_;
    std::copy_n(elements_ + from * all_heads, all_heads, elements_ + to * all_heads);
  }

  // The sequence's index-th page, perhaps in `buffer`. Only `gather` can read a sparse layer's.
  Page page(const CacheView& view, int index, int head, std::vector<std::uint16_t>& buffer) const;

  // The index-th page of the chosen positions, in `buffer`. They are in order unless `any_order`.
  Page gather(const CacheView& view, const Choice& choice, int index, int head, bool any_order,
              std::vector<std::uint16_t>& buffer) const;

 private:
  KeyValueCache(const Attention& attention, const Capacity& capacity);

  [[nodiscard]] int padded_size() const { return round_up(head_size_, kPanelRows); }
  [[nodiscard]] std::int64_t size() const { return page_size_ * heads_ * layout_.pages; }

  [[nodiscard]] Page page_at(std::uint16_t* elements) const {
    return {elements, elements + kPageTokens * padded_size(), head_size_};
  }

  [[nodiscard]] std::uint16_t* memory_of(const CacheView& view, int index, int head) const {
    const std::int64_t number = layout_.page(view.pages, view.slot, index);
    return elements_ + (number * heads_ + head) * page_size_;
  }

  Page page_in(std::vector<std::uint16_t>& buffer) const;

  LayerCache layout_;
  int heads_;
  int head_size_;
  bool is_sparse_;
  bool is_coded_;
  std::int64_t page_size_;  // Of one head's keys and values, in elements.
  std::uint16_t* elements_ = nullptr;
};

}  // namespace moerun::cpu
