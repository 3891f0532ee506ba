// Decides how much cache a job gets, before any weight is read.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "backend/device.h"

namespace moerun {

// Positions are ints, with room left to round them up.
constexpr int kMaxContext = 1 << 30;

// What an agent needs. Experts leave the card rather than let it have less.
constexpr int kAgentContext = 32768;

struct Demand {
  std::optional<int> context{};         // The user's. Without it, the model's own or what fits.
  std::vector<std::int64_t> positions;  // That each of the sequences alive at once must hold.
  std::int64_t growth = 0;              // Further positions for each, as far as the context goes.
  std::int64_t step_tokens = 1;         // The largest step that would be of use.
  int parallel = 0;                     // If not 0, that many sequences share a pool instead.
  CacheType cache_type = CacheType::bf16;
};

// For a server or a chat: `parallel` sequences of any length over one pool of pages, with room for
// cached prefixes and their snapshots. Give the Engine the same number. Where memory is short, the
// capacity may have fewer slots than that.
Demand serving_demand(int parallel);

// The smallest capacity that meets the demand. Growth shrinks to what the device has free, unless
// the user set the context. Experts that GPUs have no room for go to the host. Throws an Error if a
// sequence is longer than the context.
Capacity plan_capacity(const Device& device, const ModelDescription& model, const Demand& demand);

bool fits_in_memory(const Device& device, const ModelDescription& model, const Capacity& capacity);

// Throws an Error with the bytes needed and free if the device lacks the memory.
void require_memory(const Device& device, const ModelDescription& model, const Capacity& capacity);

}  // namespace moerun
