// Who holds each slot and page of a backend.
#pragma once

#include <cstdint>
#include <vector>

#include "engine/sequence.h"

namespace moerun {

// A page is free, used by at least one sequence, or cached: held by the prefix tree alone. What is
// given back may still be in a queued step, which runs before any step of the next holder.
//
// The host's pages and slots are for the tree, and the counts leave them out.
class CachePool {
 public:
  enum class Holder : std::uint8_t { sequence, tree };

  explicit CachePool(const Capacity& capacity);

  [[nodiscard]] int free_slots() const { return static_cast<int>(free_slots_.size()); }
  [[nodiscard]] int free_pages() const { return static_cast<int>(free_pages_.size()); }
  [[nodiscard]] int used_pages() const { return used_pages_; }
  [[nodiscard]] int cached_pages() const;
  [[nodiscard]] bool is_used(int page) const { return holders_[page].sequences > 0; }

  [[nodiscard]] int free_host_slots() const { return static_cast<int>(free_host_slots_.size()); }
  [[nodiscard]] int free_host_pages() const { return static_cast<int>(free_host_pages_.size()); }
  [[nodiscard]] int held_host_pages() const;
  [[nodiscard]] bool is_host_slot(int slot) const { return slot >= slots_; }
  [[nodiscard]] bool is_host_page(int page) const { return page >= pages_; }

  // One must be free.
  int take_slot();
  int take_host_slot();
  void release_slot(int slot);

  // A sequence holds the page. One must be free.
  int take_page();

  // The caller adds the first holder. One must be free.
  int take_host_page();

  // Adds a holder to a page that is not free.
  void share_page(int page, Holder holder);
  void release_page(int page, Holder holder);
  void release_pages(const Sequence& sequence);

  // A page is sound, until it is taken anew, once a sequence that holds it has had finite logits.
  void mark_sound(const Sequence& sequence);
  [[nodiscard]] bool is_sound(int page) const { return holders_[page].is_sound; }
  void copy_soundness(int from, int to) { holders_[to].is_sound = is_sound(from); }

 private:
  struct Holders {
    int sequences = 0;
    int nodes = 0;  // Of the tree.
    bool is_sound = false;
  };

  int slots_;
  int pages_;
  std::vector<int> free_slots_;  // Taken from the back, so that a host touches little memory.
  std::vector<int> free_pages_;
  std::vector<int> free_host_slots_;
  std::vector<int> free_host_pages_;
  std::vector<Holders> holders_;  // [pages + host_pages]
  int used_pages_ = 0;
};

}  // namespace moerun
