#include "engine/sequence_cache.h"

#include <algorithm>
#include <utility>

#include "model/description.h"
#include "model/facts.h"

namespace moerun {
namespace {

// A host commits a page's memory when it is first written, so there the cache stops short of the
// pool: at 32,768 tokens, or at a few times the most that sequences have used at once.
constexpr int kHostCachedPages = 512;
constexpr int kCachedForEachUsed = 4;

// Experts use the pages of the pool that were never written. So past this many, cached pages go to
// the host rather than take more of those.
constexpr int kOffloadCachedPages = 128;

int most_cached_pages(DeviceKind device, const Capacity& capacity) {
  if (!is_gpu(device)) {
    return kHostCachedPages;
  }
  const bool spares_pool = capacity.has_experts_on_host() && capacity.host_pages >= capacity.pages;
  return spares_pool ? kOffloadCachedPages : capacity.pages;
}

// The pages of a prefix that a new sequence never writes, and so can share.
std::span<const int> full_pages(const Prefix& prefix) {
  return std::span(prefix.pages).first(prefix.usable / kPageTokens);
}

}  // namespace

bool needs_snapshots(const ModelDescription& model, const Capacity& capacity) {
  return std::ranges::any_of(model.operations(), [&](const Operation* operation) {
    const CacheNeed need = cache_need(*operation);
    return need.state_floats > 0 || layer_cache(need.reach, capacity).ring_pages > 0;
  });
}

SequenceCache::SequenceCache(Backend& backend, DeviceKind device, const Capacity& capacity,
                             const ModelDescription& model)
    : backend_(backend),
      takes_snapshots_(needs_snapshots(model, capacity)),
      most_cached_pages_(most_cached_pages(device, capacity)),
      pool_(capacity),
      tree_(backend, pool_, takes_snapshots_) {}

int SequenceCache::pages_left_after(const Prefix& prefix, int positions) const {
  const auto already_used = static_cast<int>(
      std::ranges::count_if(full_pages(prefix), [this](int page) { return pool_.is_used(page); }));
  return pool_.free_pages() + pool_.cached_pages() - (pages_for(positions) - already_used);
}

// Making room may evict the very snapshot or page that is copied here. Nothing has written to it
// since, so the copy is still right.
Sequence SequenceCache::start(const Prefix& prefix, int positions) {
  make_room_for_slot(prefix.snapshot);
  Sequence sequence{.slot = pool_.take_slot(), .position = prefix.usable};
  if (prefix.snapshot && *prefix.snapshot != sequence.slot) {
    backend_.copy_slot(*prefix.snapshot, sequence.slot);
  }
  for (const int page : full_pages(prefix)) {
    pool_.share_page(page, CachePool::Holder::sequence);
    sequence.pages.push_back(page);
  }
  if (prefix.usable % kPageTokens != 0) {
    sequence.pages.push_back(copy_of(prefix.pages.back()));
  }
  for (int& page : sequence.pages) {
    if (pool_.is_host_page(page)) {
      make_room_for_page();
      const int on_host = std::exchange(page, pool_.take_page());
      tree_.move_page(on_host, page);
      pool_.release_page(on_host, CachePool::Holder::sequence);
    }
  }
  grow(sequence, positions);
  return sequence;
}

int SequenceCache::copy_of(int page) {
  const bool is_on_host = pool_.is_host_page(page);
  if (is_on_host) {
    pool_.share_page(page, CachePool::Holder::sequence);  // Or an evicted page could replace it.
  }
  make_room_for_page();
  const int copy = pool_.take_page();
  if (copy != page) {
    backend_.copy_page(page, copy);
  }
  if (is_on_host) {
    pool_.release_page(page, CachePool::Holder::sequence);
  }
  return copy;
}

bool SequenceCache::make_room_for_slot(std::optional<int> kept) {
  return pool_.free_slots() > 0 || tree_.evict_snapshot(kept);
}

bool SequenceCache::grow(Sequence& sequence, int positions) {
  while (std::ssize(sequence.pages) < pages_for(positions)) {
    if (!make_room_for_page()) {
      return false;
    }
    sequence.pages.push_back(pool_.take_page());
  }
  return true;
}

bool SequenceCache::make_room_for_page() {
  if (most_cached_pages_ > kOffloadCachedPages) {
    most_cached_pages_ = std::max(most_cached_pages_, kCachedForEachUsed * pool_.used_pages());
  }
  const bool has_room = pool_.free_pages() > 0 && pool_.cached_pages() < most_cached_pages_;
  return has_room || tree_.evict_page();
}

void SequenceCache::mark(Sequence& sequence, const Transcript& transcript, int required) {
  tree_.mark(transcript, sequence, required, [&]() -> std::optional<int> {
    if (!takes_snapshots_ || !make_room_for_slot(std::nullopt)) {
      return std::nullopt;
    }
    const int spare = pool_.take_slot();
    backend_.copy_slot(sequence.slot, spare);
    return spare;
  });
}

void SequenceCache::retire(Sequence& sequence, const Transcript& transcript, int required) {
  if (takes_snapshots_) {
    tree_.mark(transcript, sequence, required, [&] { return sequence.slot; });
    pool_.release_pages(sequence);
  } else {
    mark(sequence, transcript, required);
    discard(sequence);
  }
}

void SequenceCache::discard(const Sequence& sequence) {
  pool_.release_slot(sequence.slot);
  pool_.release_pages(sequence);
}

}  // namespace moerun
