#include "engine/memory_budget.h"

#include <algorithm>
#include <numeric>

namespace moerun {
namespace {

std::int64_t less_margin(std::int64_t free_bytes, Margin margin) {
  return margin == Margin::none ? free_bytes : free_bytes - free_bytes / 16;
}

// What CUDA holds of a card for a process that has allocated nothing. Most is threads' stacks.
std::int64_t context_bytes(const Card& card) {
  return (std::int64_t{256} << 20) + card.multiprocessors * (std::int64_t{9} << 18);
}

std::int64_t room_of(const Device& device, const Card& card, Margin margin) {
  constexpr std::int64_t kWideBytes = std::int64_t{1} << 30;
  // Such a card reports the page cache as used, though the host gives that up.
  const std::int64_t free = card.shares_host_memory ? device.host_free_bytes : card.free_bytes;
  std::int64_t room = less_margin(free, margin);
  if (device.memory_cap) {
    room = std::min(free - free / 64, *device.memory_cap - context_bytes(card));
  } else if (margin == Margin::wide) {
    room = std::min(room, free - kWideBytes);
  }
  return std::max<std::int64_t>(
      room / std::ranges::count(device.cards, card.ordinal, &Card::ordinal), 1);
}

}  // namespace

MemoryBudget::MemoryBudget(const Device& device, const ModelDescription& model, Margin margin)
    : device_(device), model_(model), margin_(margin) {
  for (const Card& card : device.cards) {
    rooms_.push_back(room_of(device, card, margin));
  }
  if (rooms_.empty()) {
    rooms_.push_back(less_margin(device.free_bytes, margin));
  }
}

bool MemoryBudget::is_host() const {
  return device_.cards.empty() || device_.cards.front().shares_host_memory;
}

std::int64_t MemoryBudget::total() const {
  return std::reduce(rooms_.begin(), rooms_.end());
}

std::int64_t MemoryBudget::bytes(const Capacity& capacity) const {
  if (rooms_.size() == 1) {
    return memory_need(device_, model_, capacity).total();
  }
  double fullest = 0;
  for (int stage = 0; stage < std::ssize(rooms_); ++stage) {
    const auto need = static_cast<double>(stage_need(device_, model_, capacity, stage).total());
    fullest = std::max(fullest, need / static_cast<double>(rooms_[stage]));
  }
  return static_cast<std::int64_t>(std::min(fullest * static_cast<double>(total()), 0x1p62));
}

bool MemoryBudget::fits(const Capacity& capacity) const {
  return bytes(capacity) <= total() && memory_need(device_, model_, capacity).host <= host_room();
}

std::int64_t MemoryBudget::host_room() const {
  return less_margin(device_.host_free_bytes, margin_);
}

}  // namespace moerun
