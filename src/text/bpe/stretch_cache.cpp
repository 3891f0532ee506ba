#include "text/bpe/stretch_cache.h"

#include <utility>

namespace moerun::bpe {
namespace {

// About 500,000 tokens with their text.
constexpr std::size_t kMaxRecentBytes = std::size_t{4} << 20;
constexpr std::size_t kEntryBytes = 128;  // A node and its allocations.

}  // namespace

bool StretchCache::find(const std::string& text, std::vector<TokenId>& ids) {
  const std::scoped_lock lock(mutex_);
  if (const auto entry = recent_.find(text); entry != recent_.end()) {
    ids.insert(ids.end(), entry->second.begin(), entry->second.end());
    return true;
  }
  Entries::node_type entry = older_.extract(text);
  if (entry.empty()) {
    return false;
  }
  ids.insert(ids.end(), entry.mapped().begin(), entry.mapped().end());
  add_recent(std::move(entry.key()), std::move(entry.mapped()));
  return true;
}

void StretchCache::add(std::string text, std::span<const TokenId> ids) {
  const std::scoped_lock lock(mutex_);
  add_recent(std::move(text), {ids.begin(), ids.end()});
}

void StretchCache::add_recent(std::string text, std::vector<TokenId> ids) {
  const std::size_t bytes = kEntryBytes + text.size() + ids.size() * sizeof(TokenId);
  if (bytes > kMaxRecentBytes) {
    return;
  }
  if (recent_bytes_ + bytes > kMaxRecentBytes) {
    older_ = std::exchange(recent_, {});
    recent_bytes_ = 0;
  }
  recent_bytes_ += bytes;
  recent_.emplace(std::move(text), std::move(ids));
}

}  // namespace moerun::bpe
