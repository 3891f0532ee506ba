#include "engine/drafter.h"

#include <cmath>
#include <utility>

namespace moerun {
namespace {

// Only a step tells whether the head is right. Its counts fade with every token, so one that has
// failed is tried again, about once in 300 tokens.
constexpr double kHeadFade = 1 - 1.0 / 512;

}  // namespace

DraftOffer Drafter::offer(std::span<const TokenId> tokens, Drafters drafters, int most) {
  const int length = static_cast<int>(tokens.size());
  head_.fade(std::pow(kHeadFade, length - std::exchange(head_length_, length)));
  // A simulation stands for one drafter.
  const bool uses_ngrams = drafters.ngram && !(simulated_ && drafters.head);
  if (uses_ngrams) {
    ngrams_.follow(tokens);
  }
  DraftOffer offer{length};
  for (int index = 0; index < most; ++index) {
    offer.ngram.at(index) = uses_ngrams ? ngrams_.chance(index) : 0;
    offer.head.at(index) = drafters.head ? head_.chance() : 0;
  }
  return offer;
}

std::vector<TokenId> Drafter::ngram_drafts(std::span<const TokenId> tokens, int count,
                                           int vocab_size) const {
  if (!simulated_) {
    return ngrams_.draft(tokens, count);
  }
  std::vector<TokenId> drafts(count);
  for (int index = 0; index < count; ++index) {
    const std::uint64_t bits = random_bits(~simulated_->seed, tokens.size() + index);
    drafts[index] = static_cast<TokenId>(bits % vocab_size);
  }
  return drafts;
}

void Drafter::note_head(int drafts, int kept) {
  for (int index = 0; index < drafts && index <= kept; ++index) {
    head_.note(index < kept);
  }
}

std::optional<int> Drafter::simulated_kept(int position, int drafts) const {
  if (!simulated_) {
    return std::nullopt;
  }
  int kept = 0;
  while (kept < drafts && simulated_->is_right_at(position + kept)) {
    ++kept;
  }
  return kept;
}

}  // namespace moerun
