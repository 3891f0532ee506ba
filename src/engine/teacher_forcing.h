// Feeds known tokens through a backend, and hands over the logits of every position.
#pragma once

#include <functional>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "engine/capacity.h"

namespace moerun {

struct ForcingSchedule {
  int prefill = 0;  // Tokens in each sequence's first step, unless 0.
  int width = 1;    // Tokens of a sequence in each other step.
  int batch = 1;    // Sequences that share steps. The next takes the slot of one that ends.
};

// At least one sequence, and none empty.
using Sequences = std::span<const std::vector<TokenId>>;

// Takes the [vocab_size] logits that follow a position. Those of one sequence come in order.
// Returns false to stop.
using LogitsReader = std::function<bool(int sequence, int position, std::span<const float> logits)>;

constexpr int kForcedDrafts = 2;

Demand forcing_demand(Sequences sequences, const ForcingSchedule& schedule);

// The capacity meets forcing_demand, and the ids are checked. A sequence's share of a step is cut
// only if it alone exceeds the capacity's step; otherwise it waits for a step with room. One step's
// logits are held at a time.
//
// `read_drafts`, if set, takes the [kForcedDrafts, vocab_size] logits of the draft head's greedy
// drafts after each token that starts a step, but for the first and the last few of a sequence.
void force_tokens(Backend& backend, const Capacity& capacity, int vocab_size, Sequences sequences,
                  const ForcingSchedule& schedule, const LogitsReader& read,
                  const LogitsReader& read_drafts = {});

}  // namespace moerun
