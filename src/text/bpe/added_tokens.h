#pragma once

#include <bitset>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/numeric.h"
#include "text/bpe/file.h"
#include "text/bpe/merger.h"
#include "text/bpe/piece.h"

namespace moerun::bpe {

// A token that is recognised whole, before the text is split into words.
struct AddedToken {
  TokenId id;
  bool single_word;  // Not where it touches a word character.
  bool lstrip;       // Takes the white space before it.
  bool rstrip;       // Takes the white space after it.
  bool normalized;   // Looked for in the normalized text.
  bool special;
};

using AddedTokens = std::map<std::string, AddedToken, std::less<>>;

AddedTokens read_added_tokens(const Field& list, const Merger& merger);

// Finds added tokens: the leftmost first, and the longest of those that start there.
class TokenFinder {
 public:
  void add(std::string_view content, const AddedToken& token);

  // Appends each token found to `ids`, and passes on the text around them, in order, even
  // where it is empty.
  void split(Piece piece, std::vector<TokenId>& ids, const PieceSink& on_text) const;

  // Of the token that the text starts with, or 0. The text is not empty.
  [[nodiscard]] std::size_t length_at_start_of(std::string_view text) const {
    return may_start(text) ? longest_prefix(text).length : 0;
  }

 private:
  struct Node {
    std::map<char, std::size_t> children;
    std::optional<AddedToken> token;
  };
  struct Match {
    const AddedToken* token = nullptr;
    std::size_t length = 0;
  };

  // Rules out most places without a look-up in the trie. The text is not empty.
  [[nodiscard]] bool may_start(std::string_view text) const {
    return first_bytes_[static_cast<unsigned char>(text.front())];
  }

  [[nodiscard]] Match longest_prefix(std::string_view text) const;

  std::vector<Node> trie_{1};
  std::bitset<256> first_bytes_;
};

}  // namespace moerun::bpe
