// A sequence's share of a backend's caches.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "backend/backend.h"

namespace moerun {

constexpr int pages_for(int positions) {
  return ceil_div(positions, kPageTokens);
}

struct Sequence {
  int slot = 0;
  int position = 0;          // The tokens submitted so far, or taken from a cached prefix.
  std::vector<int> pages{};  // They may reach past the position.

  // Its part of the next step, valid while the pages and the tokens stay as they are.
  StepSequence feed(std::span<const TokenId> tokens, StepOutput output);
};

// Throws an Error that names `source` if an id is outside the vocabulary.
void check_token_ids(std::span<const TokenId> tokens, int vocab_size, std::string_view source);

}  // namespace moerun
