// Chooses each sequence's drafter and how many drafts it makes, for the most tokens in a given
// time.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "engine/draft_costs.h"
#include "engine/draft_mode.h"

namespace moerun {

// With more, a step's rows already share the weights, and drafts would gain little.
constexpr int kMaxDraftingStreams = 8;

// Of a step in which so many streams decode.
constexpr std::int64_t most_drafted_rows(std::int64_t streams) {
  return streams + std::min<std::int64_t>(streams * kMaxDrafts, kMaxStepDrafts);
}

// For each draft, that it is kept if those before it are. 0 where there can be none.
using DraftChances = std::array<double, kMaxDrafts>;

struct DraftOffer {
  int position = 0;
  DraftChances ngram{};
  DraftChances head{};
};

struct DraftChoice {
  int drafts = 0;
  bool uses_head = false;

  bool operator==(const DraftChoice&) const = default;
};

// There is an offer for each sequence of the step, and they get up to `most` drafts in all.
std::vector<DraftChoice> choose_drafts(DraftMode mode, const DraftCosts& costs,
                                       std::span<const DraftOffer> offers, int most);

// Whether one stream would draft with a head that is as often right as a good one.
bool can_head_gain(const DraftCosts& costs);

}  // namespace moerun
