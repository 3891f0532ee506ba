#include "engine/sequence.h"

#include <numeric>
#include <stdexcept>

#include "base/fail.h"

namespace moerun {

StepSequence Sequence::feed(std::span<const TokenId> tokens, StepOutput output) {
  const int first = position_;
  position_ += static_cast<int>(tokens.size());
  const int pages = ceil_div(position_, kPageTokens);
  if (pages > std::ssize(pages_)) {
    throw std::logic_error("a sequence outgrew its pages");
  }
  return {slot_, first, tokens, std::span(pages_).first(pages), output};
}

CachePool::CachePool(const Capacity& capacity)
    : free_slots_(capacity.slots), free_pages_(capacity.pages) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
}

bool CachePool::has_room(int positions) const {
  return !free_slots_.empty() && ceil_div(positions, kPageTokens) <= std::ssize(free_pages_);
}

Sequence CachePool::acquire(int positions) {
  if (!has_room(positions)) {
    throw std::logic_error("the cache has no room for the sequence");
  }
  Sequence sequence;
  sequence.slot_ = free_slots_.back();
  free_slots_.pop_back();
  const int pages = ceil_div(positions, kPageTokens);
  sequence.pages_.assign(free_pages_.rbegin(), free_pages_.rbegin() + pages);
  free_pages_.resize(free_pages_.size() - pages);
  return sequence;
}

void CachePool::release(const Sequence& sequence) {
  free_slots_.push_back(sequence.slot_);
  free_pages_.insert(free_pages_.end(), sequence.pages_.rbegin(), sequence.pages_.rend());
}

void check_token_ids(std::span<const TokenId> tokens, int vocab_size, std::string_view source) {
  for (const TokenId token : tokens) {
    if (token < 0 || token >= vocab_size) {
      fail("{} has the token id {}, outside the model's vocabulary of {}", source, token,
           vocab_size);
    }
  }
}

}  // namespace moerun
