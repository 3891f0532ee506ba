#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/numeric.h"
#include "text/bpe/file.h"
#include "text/bpe/flat_map.h"

namespace moerun::bpe {

// The BPE model itself: turns one word into tokens.
class Merger {
 public:
  // The result of merging two tokens. The lowest rank in a word is merged first.
  struct Merge {
    std::uint32_t rank;
    TokenId token;
  };

  // Memory that is reused from word to word.
  struct Scratch {
    struct Symbol {
      TokenId token;
      std::uint32_t previous;
      std::uint32_t next;
      const Merge* with_next;
    };
    std::vector<TokenId> characters;
    std::vector<Symbol> symbols;
    std::vector<std::uint64_t> heap;
  };

  Merger(const Field& model, Tables tables);
  Merger(const Merger&) = delete;
  Merger& operator=(const Merger&) = delete;

  // Appends the word's tokens to `ids`, in O(n log n).
  void encode(std::string_view word, Scratch& scratch, std::vector<TokenId>& ids) const;

  [[nodiscard]] std::optional<TokenId> find(std::string_view token) const;
  [[nodiscard]] const std::vector<std::pair<std::string, TokenId>>& vocab() const { return vocab_; }

 private:
  void index_merges(const Field& field, const Tables& tables);
  void look_up_characters(std::string_view word, std::vector<TokenId>& tokens) const;
  bool append_bytes(std::string_view character, std::vector<TokenId>& tokens) const;
  void merge(Scratch& scratch) const;

  std::vector<std::pair<std::string, TokenId>> vocab_;
  FlatMap<std::string_view, TokenId> ids_;  // Its keys point into vocab_.
  FlatMap<std::uint64_t, Merge> merges_;
  std::array<std::optional<TokenId>, 256> fallback_bytes_;
  std::optional<std::string> unknown_token_;
  std::string unknown_place_;
  bool fuse_unknown_;
  bool ignore_merges_;
};

}  // namespace moerun::bpe
