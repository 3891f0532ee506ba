// Gives sequences their slots and pages: from cached prefixes where it can, and by evicting those
// where it must.
#pragma once

#include "engine/prefix_tree.h"

namespace moerun {

struct ModelDescription;

// Whether a sequence has state in its slot, which cannot be cut back as pages can.
bool needs_snapshots(const ModelDescription& model, const Capacity& capacity);

class SequenceCache {
 public:
  SequenceCache(Backend& backend, DeviceKind device, const Capacity& capacity,
                const ModelDescription& model);

  [[nodiscard]] bool takes_snapshots() const { return takes_snapshots_; }
  [[nodiscard]] const CachePool& pool() const { return pool_; }

  // Counts as a use of what it finds, and is valid until the cache changes.
  Prefix find(const Transcript& transcript, int most) { return tree_.find(transcript, most); }

  // The pages that could still be had after `start`; negative if they are too few for it.
  [[nodiscard]] int pages_left_after(const Prefix& prefix, int positions) const;

  // A sequence that stands after the prefix, with pages for more positions than it has. Sequences
  // must leave it a slot and those pages.
  Sequence start(const Prefix& prefix, int positions);

  // Returns false if sequences use so many pages that it cannot reach that many positions.
  bool grow(Sequence& sequence, int positions);

  // Caches the full pages and the whole messages that the sequence has passed.
  void publish(Sequence& sequence, const Transcript& transcript) {
    tree_.insert(transcript, sequence);
  }

  // Each also marks where it stands, after one token at least, as PrefixTree::mark does. `mark`
  // adds its state, if that is needed and a slot can be had; `retire` does too, and ends it.
  void mark(Sequence& sequence, const Transcript& transcript, int required);
  void retire(Sequence& sequence, const Transcript& transcript, int required);

  // Ends the sequence, and caches no more of it.
  void discard(const Sequence& sequence);

  // As CachePool's and PrefixTree's.
  void mark_sound(const Sequence& sequence) { pool_.mark_sound(sequence); }
  void drop_unsound() { tree_.drop_unsound(); }

 private:
  bool make_room_for_slot(std::optional<int> kept);
  bool make_room_for_page();
  int copy_of(int page);

  Backend& backend_;
  bool takes_snapshots_;
  int most_cached_pages_;
  CachePool pool_;
  PrefixTree tree_;
};

}  // namespace moerun
