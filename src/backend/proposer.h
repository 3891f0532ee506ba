// What a backend offers if its model has a draft head. Every step then also fills the head's cache.
#pragma once

#include <span>
#include <vector>

#include "backend/backend.h"

namespace moerun {

constexpr int kMaxProposals = 8;  // In one call.

// Asks for the tokens that may follow a sequence's next one.
struct Proposal {
  int slot = 0;
  int position = 0;  // Of `token`, from 1 on. The slot's next step will start there.
  TokenId token = 0;
  int drafts = 0;              // From 1 to kMaxDrafts.
  std::span<const int> pages;  // Up to the position of the last draft.
};

class Proposer {
 public:
  Proposer() = default;
  virtual ~Proposer() = default;
  Proposer(const Proposer&) = delete;
  Proposer& operator=(const Proposer&) = delete;

  // Returns each proposal's drafts. They are drawn by the slot's rule, with the noise that the
  // model's own tokens will get there, and change no sampling state. One is kNotFinite if the
  // head's logits were. No step may be queued, and the next must have all these sequences.
  //
  // `logits` gains [vocab_size] for each first draft, then for each second, and so on.
  virtual std::vector<std::vector<TokenId>> propose(std::span<const Proposal> proposals,
                                                    std::vector<float>* logits) = 0;
};

}  // namespace moerun
