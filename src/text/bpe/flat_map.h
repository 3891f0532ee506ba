#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

namespace moerun::bpe {

// A hash table of fixed capacity in one array. With std::unordered_map and its node for each
// merge, a large tokenizer takes half as long again to load.
template <class Key, class Value>
class FlatMap {
 public:
  explicit FlatMap(std::size_t capacity) : slots_(std::bit_ceil(capacity + capacity / 2 + 2)) {}

  // Returns whether the key is new.
  bool assign(Key key, Value value) {
    return !std::exchange(slots_[slot_of(key)], std::pair(key, value));
  }

  [[nodiscard]] const Value* find(Key key) const {
    const auto& slot = slots_[slot_of(key)];
    return slot ? &slot->second : nullptr;
  }

 private:
  // The key's slot, or the free one that it would take.
  [[nodiscard]] std::size_t slot_of(Key key) const {
    constexpr std::uint64_t kGoldenRatio = 0x9E3779B97F4A7C15;  // An integer hashes to itself.
    std::size_t at =
        (std::hash<Key>()(key) * kGoldenRatio) >> (64 - std::countr_zero(slots_.size()));
    while (slots_[at] && slots_[at]->first != key) {
      at = (at + 1) & (slots_.size() - 1);
    }
    return at;
  }

  std::vector<std::optional<std::pair<Key, Value>>> slots_;
};

}  // namespace moerun::bpe
