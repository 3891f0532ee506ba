#include "text/bpe/merger.h"

#include <algorithm>
#include <functional>
#include <limits>
#include <tuple>

#include "base/fail.h"
#include "text/utf8.h"

namespace moerun::bpe {
namespace {

constexpr std::uint32_t kNone = std::numeric_limits<std::uint32_t>::max();

// Sorts by `high`, then by `low`.
std::uint64_t pack(std::uint32_t high, std::uint32_t low) {
  return (std::uint64_t{high} << 32U) | low;
}

void require_plain_bpe(const Field& model) {
  if (const Field type = model["type"]; type && type.text() != "BPE") {
    type.unsupported();
  }
  if (const Field dropout = model["dropout"]; dropout && dropout.number() != 0) {
    dropout.unsupported();
  }
  for (const char* key : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    if (const Field affix = model[key]; affix && !affix.text().empty()) {
      affix.unsupported();
    }
  }
}

}  // namespace

Merger::Merger(const Field& model, Tables tables)
    : vocab_(std::move(tables.vocab)),
      ids_(vocab_.size()),
      merges_(tables.merges.size()),
      unknown_place_(model["unk_token"].place()),
      fuse_unknown_(model["fuse_unk"].flag_or(false)),
      ignore_merges_(model["ignore_merges"].flag_or(false)) {
  require_plain_bpe(model);
  if (vocab_.empty()) {
    model["vocab"].reject("must be an object of tokens and their ids");
  }
  for (const auto& [token, id] : vocab_) {
    if (!ids_.assign(token, id)) {
      fail("{} lists \"{}\" twice", model["vocab"].place(), token);
    }
  }
  index_merges(model["merges"], tables);
  if (model["byte_fallback"].flag_or(false)) {
    for (std::size_t byte = 0; byte < fallback_bytes_.size(); ++byte) {
      fallback_bytes_[byte] = find(fmt::format("<0x{:02X}>", byte));
    }
  }
  if (model["unk_token"]) {
    unknown_token_ = model["unk_token"].text();
  }
}

void Merger::index_merges(const Field& field, const Tables& tables) {
  std::ignore = field.required().items();  // Throws unless the file has a list here.
  std::string_view text = tables.merge_text;
  std::uint32_t rank = 0;
  const auto id_of = [&](std::string_view token) {
    const std::optional<TokenId> id = find(token);
    if (!id) {
      fail("{}[{}] needs \"{}\", which is not in model.vocab", field.place(), rank, token);
    }
    return *id;
  };
  for (const auto [left_length, right_length] : tables.merges) {
    const TokenId left = id_of(text.substr(0, left_length));
    const TokenId right = id_of(text.substr(left_length, right_length));
    merges_.assign(pack(left, right), {rank, id_of(text.substr(0, left_length + right_length))});
    text.remove_prefix(left_length + right_length);
    ++rank;
  }
}

std::optional<TokenId> Merger::find(std::string_view token) const {
  const TokenId* id = ids_.find(token);
  return id == nullptr ? std::nullopt : std::optional(*id);
}

void Merger::encode(std::string_view word, Scratch& scratch, std::vector<TokenId>& ids) const {
  if (const std::optional<TokenId> whole = ignore_merges_ ? find(word) : std::nullopt) {
    ids.push_back(*whole);
    return;
  }
  if (word.size() >= kNone) {
    fail("the text has a word of {} bytes, which is too long to tokenize", word.size());
  }
  look_up_characters(word, scratch.characters);
  if (scratch.characters.empty()) {
    return;
  }
  merge(scratch);
  for (std::uint32_t at = 0; at != kNone; at = scratch.symbols[at].next) {
    ids.push_back(scratch.symbols[at].token);
  }
}

// A character with no token becomes its bytes, or else the unknown token, or else nothing.
void Merger::look_up_characters(std::string_view word, std::vector<TokenId>& tokens) const {
  tokens.clear();
  bool holds_unknown = false;
  const auto release_unknown = [&] {
    if (!std::exchange(holds_unknown, false)) {
      return;
    }
    const std::optional<TokenId> unknown = find(*unknown_token_);
    if (!unknown) {
      fail("{} is \"{}\", which is not in model.vocab", unknown_place_, *unknown_token_);
    }
    tokens.push_back(*unknown);
  };
  while (!word.empty()) {
    const std::string_view character = pop_front(word);
    if (const std::optional<TokenId> id = find(character)) {
      release_unknown();
      tokens.push_back(*id);
    } else if (!append_bytes(character, tokens) && unknown_token_) {
      if (!fuse_unknown_) {
        release_unknown();
      }
      holds_unknown = true;
    }
  }
  release_unknown();
}

bool Merger::append_bytes(std::string_view character, std::vector<TokenId>& tokens) const {
  const auto token_of = [this](unsigned char byte) { return fallback_bytes_[byte]; };
  if (!std::ranges::all_of(character, [&](char byte) { return token_of(byte).has_value(); })) {
    return false;
  }
  for (const char byte : character) {
    tokens.push_back(*token_of(byte));
  }
  return true;
}

// The symbols are a linked list, and the heap holds (rank, position) for each pair that can merge.
// An entry goes stale when either of its symbols changes, and is skipped when it comes up.
void Merger::merge(Scratch& scratch) const {
  auto& symbols = scratch.symbols;
  auto& heap = scratch.heap;
  const auto offer = [&](std::uint32_t at) {
    Scratch::Symbol& symbol = symbols[at];
    symbol.with_next = symbol.next == kNone
                           ? nullptr
                           : merges_.find(pack(symbol.token, symbols[symbol.next].token));
    if (symbol.with_next != nullptr) {
      heap.push_back(pack(symbol.with_next->rank, at));
      std::ranges::push_heap(heap, std::greater());
    }
  };

  const auto count = static_cast<std::uint32_t>(scratch.characters.size());
  symbols.resize(count);
  for (std::uint32_t at = 0; at < count; ++at) {
    symbols[at] = {.token = scratch.characters[at],
                   .previous = at == 0 ? kNone : at - 1,
                   .next = at + 1 == count ? kNone : at + 1,
                   .with_next = nullptr};
  }
  for (std::uint32_t at = 0; at < count; ++at) {
    offer(at);
  }

  while (!heap.empty()) {
    std::ranges::pop_heap(heap, std::greater());
    const std::uint64_t entry = heap.back();
    heap.pop_back();
    const auto at = static_cast<std::uint32_t>(entry);
    Scratch::Symbol& left = symbols[at];
    if (left.with_next == nullptr || pack(left.with_next->rank, at) != entry) {
      continue;
    }
    Scratch::Symbol& right = symbols[left.next];
    right.with_next = nullptr;
    left.token = left.with_next->token;
    left.next = right.next;
    if (left.next != kNone) {
      symbols[left.next].previous = at;
    }
    offer(at);
    if (left.previous != kNone) {
      offer(left.previous);
    }
  }
}

}  // namespace moerun::bpe
