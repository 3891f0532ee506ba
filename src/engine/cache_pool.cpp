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

}  // namespace

CachePool::CachePool(const Capacity& capacity)
    : free_slots_(capacity.slots), free_pages_(capacity.pages), holders_(capacity.pages) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
}

int CachePool::cached_pages() const {
  return static_cast<int>(holders_.size()) - used_pages_ - free_pages();
}

int CachePool::take_slot() {
  return take_last(free_slots_);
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
  } else if (++holders_[page].sequences == 1) {
    ++used_pages_;
  }
}

void CachePool::release_page(int page, Holder holder) {
  Holders& holders = holders_[page];
  if (holder == Holder::tree) {
    --holders.nodes;
  } else if (--holders.sequences == 0) {
    --used_pages_;
  }
  if (holders.sequences == 0 && holders.nodes == 0) {
    free_pages_.push_back(page);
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
