#include "backend/cpu/key_value_cache.h"

#include <cstring>

#include "backend/cpu/coded_page.h"
#include "backend/host_cache_codes.h"

namespace moerun::cpu {
namespace {

// A sparse page has its keys as [quads, head_size, kQuad], so that an element of kQuad neighbours
// moves into a panel as one word. It has its values as [positions, head_size], in a panel's order.
constexpr int kQuad = 4;

int sparse_key_offset(int index, int element, int head_size) {
  return (index / kQuad * head_size + element) * kQuad + index % kQuad;
}

// The row of a page that lies at this place in its panels' columns.
int row_at(int place) {
  const int slot = place % kPanelRows;
  return place - slot + slot / 2 + slot % 2 * (kPanelRows / 2);
}

template <int kCount>
void copy_keys(const std::uint16_t* from, int head_size, std::uint16_t* to) {
  for (int element = 0; element < head_size; ++element) {
    std::memcpy(to + element * kPanelRows, from + element * kQuad, kCount * sizeof *to);
  }
}

}  // namespace

KeyValueCache::KeyValueCache(const Attention& attention, const Capacity& capacity)
    : layout_(layer_cache(attention.reach(), capacity)),
      heads_(attention.kv_heads),
      head_size_(attention.head_size),
      is_sparse_(attention.indexer.has_value()),
      is_coded_(capacity.cache_type == CacheType::q8),
      page_size_(is_coded_ ? CodedPage::size(head_size_) : 2 * kPageTokens * padded_size()) {}

KeyValueCache::Page KeyValueCache::page_in(std::vector<std::uint16_t>& buffer) const {
  buffer.resize(2 * kPageTokens * padded_size());
  return page_at(buffer.data());
}

KeyValueCache::Page KeyValueCache::page(const CacheView& view, int index, int head,
                                        std::vector<std::uint16_t>& buffer) const {
  if (!is_coded_) {
    return page_at(memory_of(view, index, head));
  }
  const Page widened = page_in(buffer);
  CodedPage(memory_of(view, index, head), head_size_).widen(widened);
  return widened;
}

void KeyValueCache::store(const CacheView& view, int position, int head, const float* key,
                          const float* value, std::span<const float> queries) {
  const int index = position % kPageTokens;
  std::uint16_t* const memory = memory_of(view, position / kPageTokens, head);
  if (is_coded_) {
    CodedPage(memory, head_size_).store(index, key, value, guide_of(queries, head_size_));
    return;
  }
  const Page own = page_at(memory);
  for (int element = 0; element < head_size_; ++element) {
    own.key_elements[is_sparse_ ? sparse_key_offset(index, element, head_size_)
                                : cache_offset(index, element, head_size_)] = to_bf16(key[element]);
    own.value_elements[is_sparse_ ? index * padded_size() + cache_offset(element, 0, 1)
                                  : cache_offset(element, index, kPageTokens)] =
        to_bf16(value[element]);
  }
}

KeyValueCache::Page KeyValueCache::gather(const CacheView& view, const Choice& choice, int index,
                                          int head, bool any_order,
                                          std::vector<std::uint16_t>& buffer) const {
  const Page gathered = page_in(buffer);
  const int count = std::min(kPageTokens, choice.count - index * kPageTokens);
  const bool moves_quads = any_order && count == kPageTokens && choice.group_size % kQuad == 0;
  for (int place = 0; place < count; ++place) {
    const int position = choice.position(index * kPageTokens + place);
    std::uint16_t* const memory = memory_of(view, position / kPageTokens, head);
    if (is_coded_) {
      CodedPage(memory, head_size_).widen_row(position % kPageTokens, gathered, place);
      continue;
    }
    const Page source = page_at(memory);
    const int row = moves_quads ? row_at(place) : place;
    const std::uint16_t* const key =
        source.key_elements + sparse_key_offset(position % kPageTokens, 0, head_size_);
    std::uint16_t* const key_out = gathered.key_elements + cache_offset(row, 0, head_size_);
    if (!moves_quads) {
      copy_keys<1>(key, head_size_, key_out);
    } else if (place % kQuad == 0) {
      copy_keys<kQuad>(key, head_size_, key_out);
    }
    const std::uint16_t* const value =
        source.value_elements + position % kPageTokens * padded_size();
    for (int element = 0; element < head_size_; element += kPanelRows) {
      std::memcpy(gathered.value_elements + cache_offset(element, row, kPageTokens),
                  value + element, kPanelRows * sizeof *value);
    }
  }
  return gathered;
}

}  // namespace moerun::cpu
