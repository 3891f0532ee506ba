// The prefixes whose pages, and perhaps whose slot's state, are kept for later requests.
#pragma once

#include <algorithm>
#include <compare>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/cache_pool.h"

namespace moerun {

// A sequence's tokens, as the cache needs to know them.
struct Transcript {
  std::string_view scope;  // Request::cache_scope.
  std::span<const TokenId> tokens;
  std::span<const int> ends{};  // The lengths at which its messages end, rising.
};

// What the cache has of a transcript. Its pages and its snapshot may be on the host.
struct Prefix {
  int usable = 0;                 // The first tokens, which a sequence can start after.
  std::vector<int> pages{};       // They hold those. The last may go on with other tokens.
  std::optional<int> snapshot{};  // The slot with the state after them.
  int known = 0;                  // The tokens that it has pages for, with or without a state.
};

// A node is a full page, or a mark: the first tokens of a page, up to where a message ended. Only
// a full page has children. A page is only ever appended to, so a sequence can go on writing one
// that the tree holds the start of.
//
// A node matches whole or not at all. So neither what is found nor what that saves can tell a
// client that it has guessed one more token of another's prompt.
//
// A sequence that uses a node's page uses those of all its ancestors. So every cached page can be
// freed, by dropping leaves.
//
// Where the pool has pages and slots on the host, what is evicted moves there, and the oldest there
// is dropped. A sequence holds such a page only while it starts, to keep it from being dropped.
class PrefixTree {
 public:
  // If `needs_snapshots`, a sequence can start only where there is one.
  PrefixTree(Backend& backend, CachePool& pool, bool needs_snapshots)
      : backend_(backend), pool_(pool), needs_snapshots_(needs_snapshots) {}

  // The longest prefix of up to `most` tokens. Counts as a use of what it finds.
  Prefix find(const Transcript& transcript, int most);

  // Adds the full pages and the ends of messages that the sequence has passed. Where the tree
  // already has a full page of the same tokens, the sequence gets that one in exchange for its own.
  void insert(const Transcript& transcript, Sequence& sequence);

  // Also marks where the sequence stands, for those whose first `required` tokens are the same.
  // That many may reach past its position, to the end of that page. The mark then has the
  // sequence's very values, and not an earlier one's for the same tokens.
  //
  // `take_state` is called once the mark's old snapshot is dropped, and gives the slot of its new
  // one.
  using StateTaker = std::function<std::optional<int>()>;
  void mark(const Transcript& transcript, Sequence& sequence, int required,
            const StateTaker& take_state);

  // Each frees the one that has gone unused longest, and returns false if there is none. If `kept`
  // is a snapshot on the host, it stays.
  bool evict_page();
  bool evict_snapshot(std::optional<int> kept);

  // Copies a page between the card and the host. The nodes that held it hold the copy.
  void move_page(int from, int to);

  // Drops the nodes whose pages are not sound. A sequence that uses such a page must insert no
  // more: the sequences that share its later pages might then not use their ancestors.
  void drop_unsound();

 private:
  using NodeId = std::int64_t;
  static constexpr NodeId kRoot = -1;

  struct Key {
    NodeId parent = kRoot;
    std::string scope;            // Only at the root.
    std::vector<TokenId> tokens;  // That must match, from the start of its page.
    int position = 0;             // That it has values up to, from the start of the sequence.

    auto operator<=>(const Key&) const = default;
  };

  struct Node {
    NodeId id = 0;
    const Key* key = nullptr;
    Node* parent = nullptr;
    int page = 0;
    int required = 0;  // The length of the prefix that ends with its tokens.
    int children = 0;
    std::optional<int> snapshot{};
    std::list<Node*>::iterator age{};

    // Of its page in a sequence.
    [[nodiscard]] int index() const { return pages_for(required) - 1; }

    // The greater is the better match. Of those that give as many tokens, a mark that was made for
    // this very prompt comes first, so that a repeat reads the same values.
    [[nodiscard]] std::pair<int, int> rank(int most) const {
      return {std::min(key->position, most), key->position <= most ? required : 0};
    }
  };

  using Path = std::vector<Node*>;  // Full pages, from the root on.

  // `path` reaches at least the page before that of the last required token.
  static Key key_of(const Transcript& transcript, const Path& path, int required, int position);

  Path find_path(const Transcript& transcript);
  std::vector<Node*> find_marks(const Transcript& transcript, const Path& path);
  Node* find_snapshot(const Transcript& transcript, const Path& path, int most);
  Path insert_path(const Transcript& transcript, Sequence& sequence);
  Node& insert_node(const Transcript& transcript, const Path& path, const Sequence& sequence,
                    int required, int position);
  void bring_back(Node& node, int own_page);
  [[nodiscard]] std::vector<Node*> nodes_of(int page) const;
  std::list<Node*>& ages_of(const Node& node);
  void hold_page(Node& node, int page);
  void release_page(Node& node);
  void make_youngest(Node& node);
  void touch(Node* node);
  bool make_room_on_host();
  void drop_snapshot(Node& node);
  void erase(Node& leaf);

  Backend& backend_;
  CachePool& pool_;
  bool needs_snapshots_;
  std::map<Key, Node> nodes_;
  std::multimap<int, Node*> by_page_;
  std::list<Node*> on_card_;    // The least recently used first.
  std::list<Node*> on_host_;    // Likewise.
  std::list<Node*> snapshots_;  // Likewise. There are fewer than slots, the host's included.
  NodeId next_id_ = 0;
};

// How many of their first tokens are the same.
int common_length(std::span<const TokenId> left, std::span<const TokenId> right);

}  // namespace moerun
