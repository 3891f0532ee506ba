#include "engine/cache_pool.h"

#include <numeric>
#include <stdexcept>

namespace moerun {
namespace {

int take_last(std::vector<int>& free) {
  if (free.empty()) {
    throw std::logic_error("the cache has no room for the sequence");
  }
  const int last = free.back();
  free.pop_back();
  return last;
}

std::vector<int> falling(int first, int count) {
  std::vector<int> numbers(count);
  std::iota(numbers.rbegin(), numbers.rend(), first);
  return numbers;
}

}  // namespace

CachePool::CachePool(const Capacity& capacity)
    : slots_(capacity.slots),
      pages_(capacity.pages),
      free_slots_(falling(0, slots_)),
      free_pages_(falling(0, pages_)),
      free_host_slots_(falling(slots_, capacity.host_slots)),
      free_host_pages_(falling(pages_, capacity.host_pages)),
      holders_(pages_ + capacity.host_pages) {}

int CachePool::cached_pages() const {
  return pages_ - used_pages_ - free_pages();
}

int CachePool::held_host_pages() const {
  return static_cast<int>(holders_.size()) - pages_ - free_host_pages();
}

int CachePool::take_slot() {
  return take_last(free_slots_);
}

int CachePool::take_host_slot() {
  return take_last(free_host_slots_);
}

void CachePool::release_slot(int slot) {
  (is_host_slot(slot) ? free_host_slots_ : free_slots_).push_back(slot);
}

int CachePool::take_host_page() {
  return take_last(free_host_pages_);
}

int CachePool::take_page() {
  const int page = take_last(free_pages_);
  holders_[page].is_sound = false;
  share_page(page, Holder::sequence);
  return page;
}

void CachePool::share_page(int page, Holder holder) {
  if (holder == Holder::tree) {
    ++holders_[page].nodes;
  } else if (++holders_[page].sequences == 1 && !is_host_page(page)) {
    ++used_pages_;
  }
}

void CachePool::release_page(int page, Holder holder) {
  Holders& holders = holders_[page];
  if (holder == Holder::tree) {
    --holders.nodes;
  } else if (--holders.sequences == 0 && !is_host_page(page)) {
    --used_pages_;
  }
  if (holders.sequences == 0 && holders.nodes == 0) {
    (is_host_page(page) ? free_host_pages_ : free_pages_).push_back(page);
  }
}

void CachePool::release_pages(const Sequence& sequence) {
  for (auto page = sequence.pages.rbegin(); page != sequence.pages.rend(); ++page) {
    release_page(*page, Holder::sequence);
  }
}

void CachePool::mark_sound(const Sequence& sequence) {
  for (const int page : sequence.pages) {
    holders_[page].is_sound = true;
  }
}

}  // namespace moerun
