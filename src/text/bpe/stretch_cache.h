#pragma once

#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "base/numeric.h"

namespace moerun::bpe {

// The tokens of texts that were encoded lately, since each request of a conversation repeats all of
// its messages. Holds about 8 MiB at most, and is safe to share among threads.
class StretchCache {
 public:
  // Appends the text's tokens, if it has them.
  bool find(const std::string& text, std::vector<TokenId>& ids);

  void add(std::string text, std::span<const TokenId> ids);

 private:
  using Entries = std::unordered_map<std::string, std::vector<TokenId>>;

  void add_recent(std::string text, std::vector<TokenId> ids);

  std::mutex mutex_;
  Entries recent_;  // Once full, these become the older ones, and those are dropped.
  Entries older_;
  std::size_t recent_bytes_ = 0;
};

}  // namespace moerun::bpe
