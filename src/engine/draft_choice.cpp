#include "engine/draft_choice.h"

#include <algorithm>
#include <utility>

namespace moerun {
namespace {

// Costs are estimates, so `automatic` drafts only for a clear gain. Each further stream asks for
// more: drafts slow the streams that have none, and steps of many shapes seldom replay a graph.
constexpr double kLeastGain = 1.04;
constexpr double kLeastGainOfStream = 0.03;

struct Plan {
  std::vector<DraftChoice> choices;
  double rate = 0;  // Expected tokens for a unit of cost.
};

// Adds the likeliest draft, again and again, and returns the best plan on the way that has at least
// one for each sequence that `must_draft`. `choices` has the drafters, and no drafts.
Plan best_plan(const DraftCosts& costs, std::span<const DraftOffer> offers,
               std::vector<DraftChoice> choices, int most, bool must_draft) {
  const auto chance_of_next = [&](std::size_t index) {
    const auto [drafts, uses_head] = choices[index];
    const DraftChances& chances = uses_head ? offers[index].head : offers[index].ngram;
    return drafts < kMaxDrafts ? chances.at(drafts) : 0;
  };
  std::vector<double> gains;  // Of each one's next draft, in tokens.
  std::int64_t positions = 0;
  for (std::size_t index = 0; index < offers.size(); ++index) {
    gains.push_back(chance_of_next(index));
    positions += offers[index].position;
  }
  const auto is_owed = [&](std::size_t index) {
    return must_draft && choices[index].drafts == 0 && gains[index] > 0;
  };
  int rows = static_cast<int>(offers.size());
  double tokens = rows;
  int head_passes = 0;
  std::int64_t seen = positions;
  const double least_gain = kLeastGain + kLeastGainOfStream * (rows - 1);
  Plan best{choices, least_gain * tokens / costs.of_step(rows, positions, seen)};
  for (int added = 0; added < most; ++added) {
    std::size_t next = 0;
    for (std::size_t index = 1; index < offers.size(); ++index) {
      if (std::pair(is_owed(index), gains[index]) > std::pair(is_owed(next), gains[next])) {
        next = index;
      }
    }
    if (gains[next] == 0) {
      break;
    }
    const bool was_owed = is_owed(next);
    tokens += gains[next];
    ++choices[next].drafts;
    seen += offers[next].position;
    gains[next] *= chance_of_next(next);
    head_passes = std::max(head_passes, choices[next].uses_head ? choices[next].drafts : 0);
    const double cost =
        costs.of_step(++rows, positions, seen) + costs.wait + head_passes * costs.head_pass;
    if (was_owed || tokens / cost > best.rate) {
      best = {choices, tokens / cost};
    }
  }
  return best;
}

bool prefers_head(const DraftCosts& costs, const DraftOffer& offer) {
  const auto rate_alone = [&](bool uses_head) {
    return best_plan(costs, {&offer, 1}, {{0, uses_head}}, kMaxDrafts, false).rate;
  };
  return offer.head[0] > 0 && (offer.ngram[0] == 0 || rate_alone(true) > rate_alone(false));
}

}  // namespace

std::vector<DraftChoice> choose_drafts(DraftMode mode, const DraftCosts& costs,
                                       std::span<const DraftOffer> offers, int most) {
  std::vector<DraftChoice> choices(offers.size());
  for (std::size_t index = 0; index < offers.size(); ++index) {
    choices[index].uses_head = prefers_head(costs, offers[index]);
  }
  return best_plan(costs, offers, std::move(choices), most, mode != DraftMode::automatic).choices;
}

bool can_head_gain(const DraftCosts& costs) {
  constexpr double kGoodChance = 0.8;
  DraftOffer offer;
  offer.head.fill(kGoodChance);
  return choose_drafts(DraftMode::automatic, costs, {&offer, 1}, kMaxDrafts).front().drafts > 0;
}

}  // namespace moerun
