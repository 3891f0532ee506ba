#include "engine/prefix_tree.h"

#include <algorithm>
#include <functional>
#include <iterator>

namespace moerun {
namespace {

using Holder = CachePool::Holder;

// Those that the index-th page holds.
std::span<const TokenId> tokens_of_page(std::span<const TokenId> tokens, std::size_t index) {
  const std::span<const TokenId> rest = tokens.subspan(index * kPageTokens);
  return rest.first(std::min<std::size_t>(rest.size(), kPageTokens));
}

}  // namespace

int common_length(std::span<const TokenId> left, std::span<const TokenId> right) {
  return static_cast<int>(std::ranges::mismatch(left, right).in1 - left.begin());
}

Prefix PrefixTree::find(std::span<const TokenId> tokens) {
  Prefix prefix;
  Node* last = nullptr;
  while (prefix.known % kPageTokens == 0 && prefix.known < std::ssize(tokens)) {
    const auto [child, length] = closest_child(last == nullptr ? kRoot : last->page,
                                               tokens_of_page(tokens, prefix.pages.size()));
    if (child == nullptr) {
      break;
    }
    last = child;
    prefix.known += length;
    prefix.pages.push_back(child->page);
  }
  touch(last);
  find_snapshot(tokens, prefix);
  return prefix;
}

std::pair<PrefixTree::Node*, int> PrefixTree::closest_child(int parent_page,
                                                            std::span<const TokenId> tokens) {
  std::pair<Node*, int> closest{nullptr, 0};
  const auto consider = [&](Node& node) {
    const int length = node.key->first == parent_page ? common_length(node.key->second, tokens) : 0;
    if (length > closest.second) {
      closest = {&node, length};
    }
  };
  const auto next = nodes_.lower_bound({parent_page, {tokens.begin(), tokens.end()}});
  if (next != nodes_.end()) {
    consider(next->second);
  }
  if (next != nodes_.begin()) {
    consider(std::prev(next)->second);
  }
  return closest;
}

void PrefixTree::find_snapshot(std::span<const TokenId> tokens, Prefix& prefix) {
  auto longest = snapshots_.end();
  for (auto entry = snapshots_.begin(); entry != snapshots_.end(); ++entry) {
    const Node& node = **entry;
    if (node.end <= prefix.usable || node.end > prefix.known) {
      continue;
    }
    const int index = pages_for(node.end) - 1;
    const auto& [parent_page, own_tokens] = *node.key;
    if (parent_page == (index == 0 ? kRoot : prefix.pages[index - 1]) &&
        std::ranges::equal(own_tokens, tokens_of_page(tokens.first(node.end), index))) {
      longest = entry;
      prefix.usable = node.end;
      prefix.snapshot = node.snapshot;
    }
  }
  if (longest != snapshots_.end()) {
    touch(*longest);
    snapshots_.splice(snapshots_.end(), snapshots_, longest);
  }
}

void PrefixTree::insert(std::span<const TokenId> tokens, std::span<int> pages) {
  insert_path(tokens, pages);
}

void PrefixTree::insert_snapshot(std::span<const TokenId> tokens, std::span<int> pages, int slot) {
  Node& node = insert_path(tokens, pages);
  drop_snapshot(node);
  node.snapshot = slot;
  snapshots_.push_back(&node);
}

PrefixTree::Node& PrefixTree::insert_path(std::span<const TokenId> tokens, std::span<int> pages) {
  const auto child_of = [&](Node* parent, int index) -> Node& {
    const std::span<const TokenId> own = tokens_of_page(tokens, index);
    const int parent_page = parent == nullptr ? kRoot : parent->page;
    const auto [entry, is_new] = nodes_.try_emplace({parent_page, {own.begin(), own.end()}});
    Node& node = entry->second;
    if (is_new) {
      node = {.key = &entry->first,
              .parent = parent,
              .page = pages[index],
              .end = index * kPageTokens + static_cast<int>(own.size()),
              .age = by_age_.insert(by_age_.end(), &node)};
      pool_.share_page(node.page, Holder::tree);
      if (parent != nullptr) {
        ++parent->children;
      }
    } else if (own.size() == kPageTokens && node.page != pages[index]) {
      pool_.share_page(node.page, Holder::sequence);
      pool_.release_page(std::exchange(pages[index], node.page), Holder::sequence);
    }
    return node;
  };
  Node* node = &child_of(nullptr, 0);
  for (int index = 1; node->end < std::ssize(tokens); ++index) {
    node = &child_of(node, index);
  }
  touch(node);
  return *node;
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
  std::ranges::sort(longest_first, std::greater(), &Node::end);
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
