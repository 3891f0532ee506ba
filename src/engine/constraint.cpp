#include "engine/constraint.h"

#include <algorithm>

namespace moerun {

int allowed_drafts(Constraint& constraint, std::span<const TokenId> drafts) {
  int accepted = 0;
  while (accepted < std::ssize(drafts) && constraint.accept(drafts[accepted])) {
    ++accepted;
  }
  constraint.take_back(accepted);
  return accepted;
}

void fill_masks(Constraint& constraint, std::span<const TokenId> drafts,
                std::span<MaskWord> masks) {
  const std::size_t words = masks.size() / (drafts.size() + 1);
  constraint.fill_mask(masks.first(words));
  std::size_t accepted = 0;
  while (accepted < drafts.size() && constraint.accept(drafts[accepted])) {
    ++accepted;
    constraint.fill_mask(masks.subspan(accepted * words, words));
  }
  std::ranges::fill(masks.subspan((accepted + 1) * words), ~MaskWord{0});
  constraint.take_back(static_cast<int>(accepted));
}

}  // namespace moerun
