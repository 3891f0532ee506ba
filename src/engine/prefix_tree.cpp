#include "engine/prefix_tree.h"

#include <algorithm>
#include <functional>
#include <iterator>

namespace moerun {
namespace {

using Holder = CachePool::Holder;

}  // namespace

int common_length(std::span<const TokenId> left, std::span<const TokenId> right) {
  return static_cast<int>(std::ranges::mismatch(left, right).in1 - left.begin());
}

PrefixTree::Key PrefixTree::key_of(const Transcript& transcript, const Path& path, int required,
                                   int position) {
  const int index = pages_for(required) - 1;
  const auto own = transcript.tokens.first(required).subspan(index * kPageTokens);
  return {.parent_page = index == 0 ? kRoot : path[index - 1]->page,
          .scope = std::string(index == 0 ? transcript.scope : ""),
          .tokens = {own.begin(), own.end()},
          .position = position};
}

Prefix PrefixTree::find(const Transcript& transcript, int most) {
  const Path path = find_path(transcript);
  Prefix prefix{.known = static_cast<int>(path.size()) * kPageTokens};
  Node* best = path.empty() ? nullptr : path.back();
  for (Node* mark : find_marks(transcript, path)) {
    best = best == nullptr || mark->rank(most) > best->rank(most) ? mark : best;
    if (mark->key->position == mark->required) {
      prefix.known = std::max(prefix.known, mark->required);
    }
  }
  touch(best);
  if (needs_snapshots_) {
    best = find_snapshot(transcript, path, most);
  }
  if (best != nullptr) {
    prefix.usable = std::min(best->key->position, most);
    prefix.snapshot = best->snapshot;
    for (int index = 0; index < pages_for(prefix.usable); ++index) {
      prefix.pages.push_back(index == best->index() ? best->page : path[index]->page);
    }
  }
  return prefix;
}

PrefixTree::Path PrefixTree::find_path(const Transcript& transcript) {
  Path path;
  for (int end = kPageTokens; end <= std::ssize(transcript.tokens); end += kPageTokens) {
    const auto found = nodes_.find(key_of(transcript, path, end, end));
    if (found == nodes_.end()) {
      break;
    }
    path.push_back(&found->second);
  }
  return path;
}

// The nodes that match in the page after the path, or in the transcript's last if that is earlier.
std::vector<PrefixTree::Node*> PrefixTree::find_marks(const Transcript& transcript,
                                                      const Path& path) {
  const int length = static_cast<int>(transcript.tokens.size());
  const int start = std::min<int>(std::ssize(path), pages_for(length) - 1) * kPageTokens;
  std::vector<Node*> marks;
  for (int required = start + 1; required <= std::min(start + kPageTokens, length); ++required) {
    Key key = key_of(transcript, path, required, start);
    const auto first = nodes_.lower_bound(key);
    key.position = required;
    std::for_each(first, nodes_.upper_bound(key),
                  [&](auto& entry) { marks.push_back(&entry.second); });
  }
  return marks;
}

PrefixTree::Node* PrefixTree::find_snapshot(const Transcript& transcript, const Path& path,
                                            int most) {
  auto best = snapshots_.end();
  for (auto entry = snapshots_.begin(); entry != snapshots_.end(); ++entry) {
    const Node& node = **entry;
    const bool is_in_reach = node.key->position <= most && node.index() <= std::ssize(path) &&
                             node.required <= std::ssize(transcript.tokens);
    if (is_in_reach && (best == snapshots_.end() || node.rank(most) > (*best)->rank(most)) &&
        *node.key == key_of(transcript, path, node.required, node.key->position)) {
      best = entry;
    }
  }
  if (best == snapshots_.end()) {
    return nullptr;
  }
  touch(*best);
  snapshots_.splice(snapshots_.end(), snapshots_, best);
  return *best;
}

void PrefixTree::insert(const Transcript& transcript, Sequence& sequence) {
  insert_path(transcript, sequence);
}

void PrefixTree::mark(const Transcript& transcript, Sequence& sequence, int required,
                      const StateTaker& take_state) {
  const Path path = insert_path(transcript, sequence);
  Node& node = insert_node(transcript, path, sequence, required, sequence.position);
  if (required > sequence.position) {
    const int own = sequence.pages[node.index()];
    pool_.share_page(own, Holder::tree);
    pool_.release_page(std::exchange(node.page, own), Holder::tree);
  }
  touch(&node);
  drop_snapshot(node);
  node.snapshot = take_state();
  if (node.snapshot) {
    snapshots_.push_back(&node);
  }
}

PrefixTree::Path PrefixTree::insert_path(const Transcript& transcript, Sequence& sequence) {
  Path path;
  for (int end = kPageTokens; end <= sequence.position; end += kPageTokens) {
    Node& node = insert_node(transcript, path, sequence, end, end);
    if (int& own = sequence.pages[node.index()]; own != node.page) {
      pool_.share_page(node.page, Holder::sequence);
      pool_.release_page(std::exchange(own, node.page), Holder::sequence);
    }
    path.push_back(&node);
  }
  for (const int end : transcript.ends) {
    if (end <= sequence.position) {
      by_age_.splice(by_age_.end(), by_age_, insert_node(transcript, path, sequence, end, end).age);
    }
  }
  touch(path.empty() ? nullptr : path.back());
  return path;
}

// A node that is already there stays as it is.
PrefixTree::Node& PrefixTree::insert_node(const Transcript& transcript, const Path& path,
                                          const Sequence& sequence, int required, int position) {
  const auto [entry, is_new] = nodes_.try_emplace(key_of(transcript, path, required, position));
  Node& node = entry->second;
  if (is_new) {
    const int index = pages_for(required) - 1;
    node = {.key = &entry->first,
            .parent = index == 0 ? nullptr : path[index - 1],
            .page = sequence.pages[index],
            .required = required,
            .age = by_age_.insert(by_age_.end(), &node)};
    pool_.share_page(node.page, Holder::tree);
    if (node.parent != nullptr) {
      ++node.parent->children;
    }
  }
  return node;
}

// Ancestors come out younger, so a prefix is evicted from its end.
void PrefixTree::touch(Node* node) {
  for (; node != nullptr; node = node->parent) {
    by_age_.splice(by_age_.end(), by_age_, node->age);
  }
}

bool PrefixTree::evict_page() {
  if (pool_.cached_pages() == 0) {
    return false;
  }
  const int free_before = pool_.free_pages();
  while (pool_.free_pages() == free_before) {
    Node& oldest = *by_age_.front();
    if (oldest.children > 0 || pool_.is_used(oldest.page)) {
      by_age_.splice(by_age_.end(), by_age_, oldest.age);
    } else {
      erase(oldest);
    }
  }
  return true;
}

bool PrefixTree::evict_snapshot() {
  if (snapshots_.empty()) {
    return false;
  }
  drop_snapshot(*snapshots_.front());
  return true;
}

void PrefixTree::drop_unsound() {
  std::vector<Node*> longest_first(by_age_.begin(), by_age_.end());
  std::ranges::sort(longest_first, std::greater(), &Node::required);
  for (Node* node : longest_first) {
    if (node->children == 0 && !pool_.is_sound(node->page)) {
      erase(*node);
    }
  }
}

void PrefixTree::drop_snapshot(Node& node) {
  if (node.snapshot) {
    pool_.release_slot(*node.snapshot);
    node.snapshot.reset();
    snapshots_.remove(&node);
  }
}

void PrefixTree::erase(Node& leaf) {
  drop_snapshot(leaf);
  pool_.release_page(leaf.page, Holder::tree);
  if (leaf.parent != nullptr) {
    --leaf.parent->children;
  }
  by_age_.erase(leaf.age);
  nodes_.erase(nodes_.find(*leaf.key));
}

}  // namespace moerun
