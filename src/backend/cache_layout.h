// Where the keys and values of a position live. Device code includes this file.
#pragma once

#include <cstdint>
#include <vector>

#include "base/numeric.h"

namespace moerun {

constexpr int kPageTokens = 64;

struct BlockRange {
  int first = 0;
  int end = 0;
};

// One card's part of a model.
struct StagePlan {
  BlockRange blocks;
};

// What a backend allocates for.
struct Capacity {
  int context = 0;                  // Positions of the longest sequence.
  int slots = 1;                    // Sequences alive at once.
  int pages = 0;                    // In the pool that all sequences share.
  int step_tokens = 0;              // The most tokens in a step.
  std::vector<StagePlan> stages{};  // For GPUs. With none, one card holds the whole model.

  [[nodiscard]] int stage_count() const {
    return stages.empty() ? 1 : static_cast<int>(stages.size());
  }
  [[nodiscard]] BlockRange blocks_of(int stage, int blocks) const {
    return stages.empty() ? BlockRange{0, blocks} : stages.at(stage).blocks;
  }
};

// The cache of one attention layer, as numbered pages of kPageTokens positions. A layer that sees
// everything uses the sequence's own page table. A windowed layer gives each slot a ring.
struct LayerCache {
  int pages = 0;
  int ring_pages = 0;  // Of each slot; 0 if the layer is paged.

  // `table` is StepSequence::pages, and `index` is position / kPageTokens.
  [[nodiscard]] MOERUN_HOST_DEVICE int page(const int* table, int slot, int index) const {
    return ring_pages > 0 ? slot * ring_pages + index % ring_pages : table[index];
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
  return {ring_pages * capacity.slots, ring_pages};
}

}  // namespace moerun
