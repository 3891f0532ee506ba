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
  return {.parent = index == 0 ? kRoot : path[index - 1]->id,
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
    release_page(node);
    hold_page(node, sequence.pages[node.index()]);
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
    if (int& own = sequence.pages[node.index()]; pool_.is_host_page(node.page)) {
      bring_back(node, own);
    } else if (own != node.page) {
      pool_.share_page(node.page, Holder::sequence);
      pool_.release_page(std::exchange(own, node.page), Holder::sequence);
    }
    path.push_back(&node);
  }
  for (const int end : transcript.ends) {
    if (end <= sequence.position) {
      make_youngest(insert_node(transcript, path, sequence, end, end));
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
    node = {.id = next_id_++,
            .key = &entry->first,
            .parent = index == 0 ? nullptr : path[index - 1],
            .required = required};
    hold_page(node, sequence.pages[index]);
    if (node.parent != nullptr) {
      ++node.parent->children;
    }
  }
  return node;
}

// The exchange for a page on the host: its values replace the sequence's, and marks take those to
// the host. If that has no room for them, the node gets the sequence's values instead.
void PrefixTree::bring_back(Node& node, int own_page) {
  if (by_page_.contains(own_page)) {
    pool_.share_page(node.page, Holder::sequence);
    const bool has_room = make_room_on_host();
    pool_.release_page(node.page, Holder::sequence);
    if (!has_room) {
      release_page(node);
      hold_page(node, own_page);
      return;
    }
    move_page(own_page, pool_.take_host_page());
  }
  move_page(node.page, own_page);
}

void PrefixTree::move_page(int from, int to) {
  backend_.copy_page(from, to);
  pool_.copy_soundness(from, to);
  for (Node* node : nodes_of(from)) {
    release_page(*node);
    hold_page(*node, to);
  }
}

std::vector<PrefixTree::Node*> PrefixTree::nodes_of(int page) const {
  std::vector<Node*> nodes;
  for (auto [entry, end] = by_page_.equal_range(page); entry != end; ++entry) {
    nodes.push_back(entry->second);
  }
  return nodes;
}

std::list<PrefixTree::Node*>& PrefixTree::ages_of(const Node& node) {
  return pool_.is_host_page(node.page) ? on_host_ : on_card_;
}

void PrefixTree::hold_page(Node& node, int page) {
  node.page = page;
  node.age = ages_of(node).insert(ages_of(node).end(), &node);
  by_page_.emplace(page, &node);
  pool_.share_page(page, Holder::tree);
}

void PrefixTree::release_page(Node& node) {
  ages_of(node).erase(node.age);
  by_page_.erase(std::find_if(by_page_.lower_bound(node.page), by_page_.end(),
                              [&](const auto& entry) { return entry.second == &node; }));
  pool_.release_page(node.page, Holder::tree);
}

void PrefixTree::make_youngest(Node& node) {
  ages_of(node).splice(ages_of(node).end(), ages_of(node), node.age);
}

// Ancestors come out younger, so a prefix is evicted from its end.
void PrefixTree::touch(Node* node) {
  for (; node != nullptr; node = node->parent) {
    make_youngest(*node);
  }
}

bool PrefixTree::evict_page() {
  if (pool_.cached_pages() == 0) {
    return false;
  }
  const int free_before = pool_.free_pages();
  while (pool_.free_pages() == free_before) {
    Node& oldest = *on_card_.front();
    if (!pool_.is_used(oldest.page) && make_room_on_host()) {
      move_page(oldest.page, pool_.take_host_page());
    } else if (oldest.children > 0 || pool_.is_used(oldest.page)) {
      make_youngest(oldest);
    } else {
      erase(oldest);
    }
  }
  return true;
}

bool PrefixTree::make_room_on_host() {
  while (pool_.free_host_pages() == 0) {
    const auto oldest = std::ranges::find_if(on_host_, [&](const Node* node) {
      return node->children == 0 && !pool_.is_used(node->page);
    });
    if (oldest == on_host_.end()) {
      return false;
    }
    erase(**oldest);
  }
  return true;
}

bool PrefixTree::evict_snapshot(std::optional<int> kept) {
  const auto is_on_host = [&](const Node* node) { return pool_.is_host_slot(*node->snapshot); };
  const auto oldest = std::ranges::find_if_not(snapshots_, is_on_host);
  if (oldest == snapshots_.end()) {
    return false;
  }
  // It takes the place only of one that is older.
  const auto older = std::find_if(snapshots_.begin(), oldest,
                                  [&](const Node* node) { return node->snapshot != kept; });
  if (pool_.free_host_slots() == 0 && older != oldest) {
    drop_snapshot(**older);
  }
  Node& node = **oldest;
  if (pool_.free_host_slots() == 0) {
    drop_snapshot(node);
    return true;
  }
  const int slot = pool_.take_host_slot();
  backend_.copy_slot(*node.snapshot, slot);
  pool_.release_slot(std::exchange(*node.snapshot, slot));
  return true;
}

void PrefixTree::drop_unsound() {
  std::vector<Node*> longest_first(on_card_.begin(), on_card_.end());
  longest_first.insert(longest_first.end(), on_host_.begin(), on_host_.end());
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
  release_page(leaf);
  if (leaf.parent != nullptr) {
    --leaf.parent->children;
  }
  nodes_.erase(nodes_.find(*leaf.key));
}

}  // namespace moerun
