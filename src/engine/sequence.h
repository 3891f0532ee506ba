// A sequence's share of a backend's caches.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "backend/backend.h"

namespace moerun {

// A slot, the pages of every position that it may reach, and how far it has come.
class Sequence {
 public:
  // The tokens submitted so far.
  [[nodiscard]] int position() const { return position_; }
  [[nodiscard]] int slot() const { return slot_; }

  // Its part of the next step, valid while the sequence and the tokens live.
  StepSequence feed(std::span<const TokenId> tokens, StepOutput output);

 private:
  friend class CachePool;
  int slot_ = 0;
  int position_ = 0;
  std::vector<int> pages_;
};

// The slots and pages that no sequence holds.
class CachePool {
 public:
  explicit CachePool(const Capacity& capacity);

  [[nodiscard]] bool has_room(int positions) const;

  // Takes all the pages at once, so that a running sequence never lacks one. There must be room.
  Sequence acquire(int positions);

  // Queued steps may still use the sequence: they run before any step of the next owner.
  void release(const Sequence& sequence);

 private:
  std::vector<int> free_slots_;  // Taken from the back.
  std::vector<int> free_pages_;
};

// Throws an Error that names `source` if an id is outside the vocabulary.
void check_token_ids(std::span<const TokenId> tokens, int vocab_size, std::string_view source);

}  // namespace moerun
