// What one request knows of its own drafts.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "engine/draft_choice.h"
#include "engine/ngram_drafter.h"

namespace moerun {

// The drafters that an engine may use.
struct Drafters {
  bool ngram = false;
  bool head = false;
};

class Drafter {
 public:
  Drafter(int prompt_length, std::optional<SimulatedAcceptance> simulated)
      : simulated_(simulated), ngrams_(prompt_length, simulated) {}

  // For up to `most` drafts after these tokens, which have the whole prompt and only ever grow.
  DraftOffer offer(std::span<const TokenId> tokens, Drafters drafters, int most);

  // Of the same tokens as its last offer, which had as many.
  [[nodiscard]] std::vector<TokenId> ngram_drafts(std::span<const TokenId> tokens, int count,
                                                  int vocab_size) const;

  // The head made so many drafts, of which the first so many were kept.
  void note_head(int drafts, int kept);

  // If acceptance is simulated: how many of the drafts from that position on are to be kept.
  [[nodiscard]] std::optional<int> simulated_kept(int position, int drafts) const;

 private:
  std::optional<SimulatedAcceptance> simulated_;
  NgramDrafter ngrams_;
  Acceptance head_{0.75, 5};
  int head_length_ = 0;  // Of the tokens when its counts last faded.
};

}  // namespace moerun
