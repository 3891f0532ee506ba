// Guesses that a sequence goes on as it did where its last tokens came before.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <vector>

#include "engine/acceptance.h"

namespace moerun {

// It needs no model to learn how good its guesses are: each token of a reply tells.
class NgramDrafter {
 public:
  static constexpr int kLeastMatch = 3;

  // If simulated, it always has a match, but no tokens to draft.
  explicit NgramDrafter(int prompt_length, std::optional<SimulatedAcceptance> simulated = {})
      : prompt_length_(prompt_length), simulated_(simulated) {}

  // Reads the tokens that it has not seen. They have the whole prompt, and only ever grow.
  void follow(std::span<const TokenId> tokens);

  // That draft `index` is right, if those before it are. 0 without a match.
  [[nodiscard]] double chance(int index) const;

  // `tokens` are those that it last followed, and it has a match.
  [[nodiscard]] std::vector<TokenId> draft(std::span<const TokenId> tokens, int count) const;

 private:
  static int grade_of(int match_length);
  [[nodiscard]] std::size_t bucket_of(std::span<const TokenId> tokens, int end) const;
  void index_before(std::span<const TokenId> tokens, int end);
  void search(std::span<const TokenId> tokens);

  int prompt_length_;
  std::optional<SimulatedAcceptance> simulated_;
  int followed_ = 0;

  // An end is the position after kLeastMatch tokens. Those of a bucket are chained, latest first.
  std::vector<int> latest_ends_;   // [buckets], 0 for none.
  std::vector<int> earlier_ends_;  // For each end so far.

  int source_ = 0;        // Of the token that it expects next.
  int match_length_ = 0;  // Of the tokens before that one which equal the last.

  // For matches of 3, 4 to 7, 8 to 15, 16 to 31, and more tokens.
  std::array<Acceptance, 5> grades_{{{0.3, 4}, {0.45, 4}, {0.7, 4}, {0.85, 4}, {0.92, 4}}};
};

}  // namespace moerun
