#include <algorithm>

#include "backend/reference/operation.h"

namespace moerun::reference {
namespace {

std::int64_t position_floats(const CacheNeed& need, const Capacity& capacity) {
  return std::int64_t{layer_cache(need.reach, capacity).pages} * kPageTokens * need.position_values;
}

void copy_part(float* parts, std::size_t size, int from, int to) {
  std::copy_n(parts + from * size, size, parts + to * size);
}

}  // namespace

Cache::Cache(const CacheNeed& need, const Capacity& capacity)
    : layout_(layer_cache(need.reach, capacity)),
      type_(capacity.cache_type),
      position_values_(need.position_values),
      state_floats_(need.state_floats),
      positions_(std::make_unique_for_overwrite<float[]>(position_floats(need, capacity))),
      states_(std::make_unique_for_overwrite<float[]>(state_floats_ * capacity.slots)) {}

std::int64_t Cache::floats(const CacheNeed& need, const Capacity& capacity) {
  return position_floats(need, capacity) + need.state_floats * capacity.slots;
}

std::span<float> Cache::at(const HostRow& row, int position) const {
  const std::int64_t page = layout_.page(row.pages, row.slot, position / kPageTokens);
  const std::int64_t place = page * kPageTokens + position % kPageTokens;
  return {&positions_[place * position_values_], position_values_};
}

std::vector<std::span<float>> Cache::states(std::span<const HostRow> rows) const {
  std::vector<std::span<float>> states;
  for (const HostRow& row : rows) {
    states.emplace_back(states_.get() + row.slot * state_floats_, state_floats_);
    if (row.position == 0) {
      std::ranges::fill(states.back(), 0);
    }
  }
  return states;
}

void Cache::copy_slot(int from, int to) const {
  copy_part(states_.get(), state_floats_, from, to);
  copy_part(positions_.get(), position_values_ * layout_.ring_pages * kPageTokens, from, to);
}

void Cache::copy_page(int from, int to) const {
  copy_part(positions_.get(), layout_.ring_pages > 0 ? 0 : position_values_ * kPageTokens, from,
            to);
}

}  // namespace moerun::reference
