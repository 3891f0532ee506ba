// Where a model lies on GPUs: its blocks over the cards, and its experts between them and the host.
#pragma once

#include <string>
#include <vector>

#include "engine/memory_budget.h"

namespace moerun {

// Whole layers for each card, in proportion to its room. Throws an Error if there are fewer layers.
std::vector<StagePlan> split_over_cards(const MemoryBudget& budget);

bool has_routed_experts(const ModelDescription& model);

// Gives the rest of each card to experts: to berths, and to whole layers where the host lacks the
// room for them or the card nearly has it.
void place_experts(const MemoryBudget& budget, Capacity& capacity);

// Sets how many cached pages and snapshots may move to the host's memory.
void allow_host_prefixes(const MemoryBudget& budget, Capacity& capacity);

// The share of the experts' bytes that the cards always hold. Idle cache and scratch hold more.
double share_on_cards(const ModelDescription& model, const Capacity& capacity);

// The most that cached prefixes take of the host's memory.
std::int64_t host_prefix_bytes(const MemoryNeed& need, const Capacity& capacity);

// One line, as "1.52 GB of dense weights, a context of 65536, and all 18.12 GB of experts on the
// card".
std::string placement_text(const Device& device, const ModelDescription& model,
                           const Capacity& capacity);

}  // namespace moerun
