#include "text/bpe/added_tokens.h"

#include <algorithm>

#include "text/bpe/pattern.h"
#include "text/utf8.h"

namespace moerun::bpe {
namespace {

bool is_space(std::string_view character) {
  static const Pattern space(R"(\p{White_Space})", "white space");
  return space.occurs_in(character);
}

bool is_in_words(std::string_view character) {
  static const Pattern word(R"([\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200C}\x{200D}])", "a word");
  return word.occurs_in(character);
}

bool touches_word(std::string_view before, std::string_view after) {
  return (!before.empty() && is_in_words(last_character(before))) ||
         (!after.empty() && is_in_words(first_character(after)));
}

std::string_view without_trailing_space(std::string_view text) {
  while (!text.empty() && is_space(last_character(text))) {
    pop_back(text);
  }
  return text;
}

std::size_t skip_space(std::string_view text, std::size_t from) {
  while (from < text.size() && is_space(first_character(text.substr(from)))) {
    from += first_character(text.substr(from)).size();
  }
  return from;
}

}  // namespace

AddedTokens read_added_tokens(const Field& list, const Merger& merger) {
  AddedTokens tokens;
  // Like Python's tokenizers, which models are trained with, this goes by order and not by "id".
  auto next_id = static_cast<TokenId>(merger.vocab().size());
  for (const Field& entry : list.items()) {
    const std::string content = entry["content"].text();
    if (content.empty()) {
      continue;
    }
    const auto earlier = tokens.find(content);
    const std::optional<TokenId> known =
        earlier != tokens.end() ? earlier->second.id : merger.find(content);
    const bool special = entry["special"].flag_or(false);
    tokens[content] = {.id = known ? *known : next_id++,
                       .single_word = entry["single_word"].flag_or(false),
                       .lstrip = entry["lstrip"].flag_or(false),
                       .rstrip = entry["rstrip"].flag_or(false),
                       .normalized = entry["normalized"].flag_or(!special),
                       .special = special};
  }
  return tokens;
}

void TokenFinder::add(std::string_view content, const AddedToken& token) {
  std::size_t node = 0;
  for (const char byte : content) {
    if (node == 0) {
      first_bytes_.set(static_cast<unsigned char>(byte));
    }
    node = trie_[node].children.try_emplace(byte, trie_.size()).first->second;
    if (node == trie_.size()) {
      trie_.emplace_back();
    }
  }
  trie_[node].token = token;
}

TokenFinder::Match TokenFinder::longest_prefix(std::string_view text) const {
  Match longest;
  const Node* node = trie_.data();
  for (std::size_t length = 1; length <= text.size(); ++length) {
    const auto child = node->children.find(text[length - 1]);
    if (child == node->children.end()) {
      break;
    }
    node = &trie_[child->second];
    if (node->token) {
      longest = {&*node->token, length};
    }
  }
  return longest;
}

void TokenFinder::split(Piece piece, std::vector<TokenId>& ids, const PieceSink& on_text) const {
  const std::string_view text = piece.text;
  std::size_t consumed = 0;  // After an rstrip, this is ahead of the search.
  for (std::size_t end = 0; end < text.size();) {
    const std::size_t begin = end;
    const std::string_view rest = text.substr(begin);
    const auto [token, length] = may_start(rest) ? longest_prefix(rest) : Match();
    end += std::max<std::size_t>(length, 1);
    if (token == nullptr ||
        (token->single_word && touches_word(text.substr(0, begin), text.substr(end)))) {
      continue;
    }
    if (consumed <= begin) {
      const std::string_view before = text.substr(consumed, begin - consumed);
      on_text(piece.narrowed_to(token->lstrip ? without_trailing_space(before) : before));
    }
    ids.push_back(token->id);
    consumed = token->rstrip ? skip_space(text, std::max(end, consumed)) : end;
  }
  on_text(piece.narrowed_to(text.substr(consumed)));
}

}  // namespace moerun::bpe
