// Where the keys and values of a position live. Device code includes this file.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/numeric.h"

namespace moerun {

constexpr int kPageTokens = 64;

// How keys and values are stored. q8 is int8, with a bf16 scale for each kCacheGroup of a head.
enum class CacheType : std::uint8_t { bf16, q8 };
constexpr int kCacheGroup = 32;

struct BlockRange {
  int first = 0;
  int end = 0;
};

// One card's part of a model.
struct StagePlan {
  BlockRange blocks;
  // If set, routed experts live on the host, and the card keeps at least so many of each layer.
  std::optional<int> berths{};
  int whole_layers = 0;  // The first so many layers of experts stay on the card all the same.
};

// What a backend allocates for.
struct Capacity {
  int context = 0;      // Positions of the longest sequence.
  int slots = 1;        // Sequences alive at once.
  int pages = 0;        // In the pool that all sequences share.
  int step_tokens = 0;  // The most tokens in a step.
  CacheType cache_type = CacheType::bf16;

  // For GPUs.
  std::vector<StagePlan> stages{};  // With none, one card holds the whole model.
  int host_pages = 0;  // Numbered from `pages` on. No step uses them: they are only copied.
  int host_slots = 0;  // Likewise, from `slots` on.

  [[nodiscard]] int stage_count() const {
    return stages.empty() ? 1 : static_cast<int>(stages.size());
  }
  [[nodiscard]] bool has_experts_on_host() const {
    return std::ranges::any_of(stages,
                               [](const StagePlan& plan) { return plan.berths.has_value(); });
  }
  [[nodiscard]] StagePlan stage(int index, int model_blocks) const {
    return stages.empty() ? StagePlan{{0, model_blocks}} : stages.at(index);
  }
};

// The cache of one attention layer, as numbered pages of kPageTokens positions. A layer that sees
// everything uses the sequence's own page table. A windowed layer gives each slot a ring.
struct LayerCache {
  int pages = 0;
  int ring_pages = 0;         // Of each slot; 0 if the layer is paged.
  unsigned ring_inverse = 0;  // 2^32 / ring_pages, since a GPU takes 20 instructions to divide.

  // `table` is StepSequence::pages, and `index` is position / kPageTokens.
  [[nodiscard]] MOERUN_HOST_DEVICE int page(const int* table, int slot, int index) const {
    const auto turns =
        static_cast<int>(std::uint64_t{ring_inverse} * static_cast<unsigned>(index) >> 32);
    const int rest = index - turns * ring_pages;  // There may be one turn more.
    return ring_pages > 0 ? slot * ring_pages + rest - (rest < ring_pages ? 0 : ring_pages)
                          : table[index];
  }
};

// A ring holds a whole step and the window before it, so a step can write before it reads. Where
// the rings would outgrow the pool, the layer is paged like the others.
inline LayerCache layer_cache(int window, const Capacity& capacity) {
  const auto ring =
      ceil_div<std::int64_t>(std::int64_t{window} + capacity.step_tokens, kPageTokens);
  if (window == 0 || (ring + 1) * capacity.slots >= capacity.pages) {
    return {capacity.pages, 0};
  }
  const int ring_pages = static_cast<int>(ring) + 1;
  return {ring_pages * capacity.slots, ring_pages,
          static_cast<unsigned>((1ULL << 32) / ring_pages)};
}

}  // namespace moerun
