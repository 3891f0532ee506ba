// Who holds each slot and page of a backend.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/sequence.h"

namespace moerun {

// A page is free, used by at least one sequence, or cached: held by the prefix tree alone. What is
// given back may still be in a queued step, which runs before any step of the next holder.
class CachePool {
 public:
  enum class Holder : std::uint8_t { sequence, tree };

  explicit CachePool(const Capacity& capacity);

  [[nodiscard]] int free_slots() const { return static_cast<int>(free_slots_.size()); }
  [[nodiscard]] int free_pages() const { return static_cast<int>(free_pages_.size()); }
  [[nodiscard]] int used_pages() const { return used_pages_; }
  [[nodiscard]] int cached_pages() const;
  [[nodiscard]] bool is_used(int page) const { return holders_[page].sequences > 0; }

  // One must be free.
  int take_slot();
  void release_slot(int slot) { free_slots_.push_back(slot); }

  // A sequence holds the page. One must be free.
  int take_page();

  // Adds a holder to a page that is not free.
  void share_page(int page, Holder holder);
  void release_page(int page, Holder holder);
  void release_pages(const Sequence& sequence);

  // A page is sound, until it is taken anew, once a sequence that holds it has had finite logits.
  void mark_sound(const Sequence& sequence);
  [[nodiscard]] bool is_sound(int page) const { return holders_[page].is_sound; }

 private:
  struct Holders {
    int sequences = 0;
    int nodes = 0;  // Of the tree.
    bool is_sound = false;
  };

  std::vector<int> free_slots_;  // Taken from the back, so that a host touches little memory.
  std::vector<int> free_pages_;
  std::vector<Holders> holders_;  // [pages]
  int used_pages_ = 0;
};

}  // namespace moerun
