// Says which tokens a reply may have next.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "backend/sampling.h"

namespace moerun {

// Follows one reply from its first token. The thread that runs steps calls it, so it must be quick,
// and it must not throw.
class Constraint {
 public:
  Constraint() = default;
  virtual ~Constraint() = default;
  Constraint(const Constraint&) = delete;
  Constraint& operator=(const Constraint&) = delete;

  // Writes all of a [mask_words(vocab_size)] mask, which allows one token at least. Where the reply
  // cannot go on, `accept` then refuses that token.
  virtual void fill_mask(std::span<MaskWord> mask) = 0;

  // Moves past the token. If that is not allowed, it returns false and stays where it is.
  virtual bool accept(TokenId token) = 0;

  // Moves back before the last `tokens` that it accepted, which are kMaxDrafts at most.
  virtual void take_back(int tokens) = 0;
};

using ConstraintMaker = std::function<std::unique_ptr<Constraint>()>;

// How many of the first drafts are allowed. The constraint ends where it stood.
int allowed_drafts(Constraint& constraint, std::span<const TokenId> drafts);

// Writes [drafts + 1, mask_words(vocab_size)] masks: for the next token, and for the one after each
// draft. Those after a forbidden draft allow all. The constraint ends where it stood.
void fill_masks(Constraint& constraint, std::span<const TokenId> drafts, std::span<MaskWord> masks);

}  // namespace moerun
