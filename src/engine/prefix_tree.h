// The prefixes whose pages, and perhaps whose slot's state, are kept for later requests.
#pragma once

#include <list>
#include <map>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "engine/cache_pool.h"

namespace moerun {

// What the cache has of some tokens.
struct Prefix {
  int known = 0;                  // The first tokens, which `pages` holds.
  std::vector<int> pages{};       // The last may go on with other tokens.
  int usable = 0;                 // How many of those a sequence can start after.
  std::optional<int> snapshot{};  // The slot with the state after the usable tokens.
};

// A node is the first tokens of a page, and only one that fills its page has children. A page is
// only ever appended to, so a sequence can go on writing one that the tree holds the start of.
//
// A sequence that uses a node's page uses those of all its ancestors. So every cached page can be
// freed, by dropping leaves.
class PrefixTree {
 public:
  explicit PrefixTree(CachePool& pool) : pool_(pool) {}

  // Counts as a use of what it finds. The usable tokens are those of the longest snapshot.
  Prefix find(std::span<const TokenId> tokens);

  // `pages` are a sequence's, and hold the tokens. Where the tree already has a full page of the
  // same tokens, the sequence gets that one in exchange for its own.
  void insert(std::span<const TokenId> tokens, std::span<int> pages);

  // Also takes over a slot that has the state after the tokens.
  void insert_snapshot(std::span<const TokenId> tokens, std::span<int> pages, int slot);

  // Each frees the one that has gone unused longest, and returns false if there is none.
  bool evict_page();
  bool evict_snapshot();

  // Drops the nodes whose pages are not sound. A sequence that uses such a page must insert no
  // more: the sequences that share its later pages might then not use their ancestors.
  void drop_unsound();

 private:
  static constexpr int kRoot = -1;

  // The page of a node's parent, and its own tokens. Siblings are neighbours, sorted by tokens.
  using Key = std::pair<int, std::vector<TokenId>>;

  struct Node {
    const Key* key = nullptr;
    Node* parent = nullptr;
    int page = 0;
    int end = 0;  // The length of the prefix.
    int children = 0;
    std::optional<int> snapshot{};
    std::list<Node*>::iterator age{};
  };

  // The child that starts with the most of these tokens, and how many that is.
  std::pair<Node*, int> closest_child(int parent_page, std::span<const TokenId> tokens);
  void find_snapshot(std::span<const TokenId> tokens, Prefix& prefix);
  Node& insert_path(std::span<const TokenId> tokens, std::span<int> pages);
  void touch(Node* node);
  void drop_snapshot(Node& node);
  void erase(Node& leaf);

  CachePool& pool_;
  std::map<Key, Node> nodes_;
  std::list<Node*> by_age_;     // The least recently used first.
  std::list<Node*> snapshots_;  // Likewise. There are fewer than slots.
};

// How many of their first tokens are the same.
int common_length(std::span<const TokenId> left, std::span<const TokenId> right);

}  // namespace moerun
