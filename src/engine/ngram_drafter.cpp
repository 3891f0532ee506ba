#include "engine/ngram_drafter.h"

#include <algorithm>
#include <bit>

namespace moerun {
namespace {

// These bound a token's work, whatever the text.
constexpr int kMostCandidates = 64;
constexpr int kLongestSearch = 32;

constexpr double kFade = 1 - 1.0 / 64;  // Of a grade's counts, for each guess.

}  // namespace

void NgramDrafter::follow(std::span<const TokenId> tokens) {
  if (followed_ == 0) {
    followed_ = prompt_length_;
    search(tokens.first(followed_));
  }
  while (followed_ < std::ssize(tokens)) {
    const int position = followed_++;
    if (match_length_ > 0) {
      const bool is_right =
          simulated_ ? simulated_->is_right_at(position) : tokens[source_] == tokens[position];
      Acceptance& grade = grades_.at(grade_of(match_length_));
      grade.fade(kFade);
      grade.note(is_right);
      if (is_right) {
        ++source_;
        ++match_length_;
        continue;
      }
    }
    search(tokens.first(followed_));
  }
}

double NgramDrafter::chance(int index) const {
  return match_length_ == 0 ? 0 : grades_.at(grade_of(match_length_ + index)).chance();
}

std::vector<TokenId> NgramDrafter::draft(std::span<const TokenId> tokens, int count) const {
  const std::span<const TokenId> after = tokens.subspan(source_);
  std::vector<TokenId> drafts(count);
  for (int index = 0; index < count; ++index) {
    // A match that reaches the end has a period.
    drafts[index] = after[index % after.size()];
  }
  return drafts;
}

int NgramDrafter::grade_of(int match_length) {
  return static_cast<int>(std::bit_width(static_cast<unsigned>(std::min(match_length, 32)))) - 2;
}

std::size_t NgramDrafter::bucket_of(std::span<const TokenId> tokens, int end) const {
  std::uint64_t hash = 0;
  for (const TokenId token : tokens.subspan(end - kLeastMatch, kLeastMatch)) {
    hash = (hash + token) * 0x9e3779b97f4a7c15;
  }
  return (hash >> 32) & (latest_ends_.size() - 1);
}

void NgramDrafter::index_before(std::span<const TokenId> tokens, int end) {
  if (end > std::ssize(latest_ends_)) {
    latest_ends_.assign(std::bit_ceil(static_cast<std::size_t>(end) + 1024), 0);
    earlier_ends_.assign(kLeastMatch, 0);
  }
  for (auto next = static_cast<int>(earlier_ends_.size()); next < end; ++next) {
    int& latest = latest_ends_[bucket_of(tokens, next)];
    earlier_ends_.push_back(latest);
    latest = next;
  }
}

// The longest match wins, and then the latest.
void NgramDrafter::search(std::span<const TokenId> tokens) {
  const int length = static_cast<int>(tokens.size());
  source_ = 0;
  match_length_ = simulated_ ? kLeastMatch : 0;
  if (simulated_ || length <= kLeastMatch) {
    return;
  }
  index_before(tokens, length);
  int end = latest_ends_[bucket_of(tokens, length)];
  for (int tried = 0; end > 0 && tried < kMostCandidates; ++tried, end = earlier_ends_[end]) {
    int same = 0;
    while (same < std::min(end, kLongestSearch) &&
           tokens[end - 1 - same] == tokens[length - 1 - same]) {
      ++same;
    }
    if (same >= kLeastMatch && same > match_length_) {
      source_ = end;
      match_length_ = same;
    }
  }
}

}  // namespace moerun
