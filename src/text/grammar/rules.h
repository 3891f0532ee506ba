// Builds the text of a grammar in xgrammar's EBNF.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"
#include "text/tokenizer.h"

namespace moerun::grammar {

inline constexpr std::size_t kMaxGrammarBytes = 512 << 10;

// xgrammar sees this byte before the text of a special token or a tag's token, and in no other.
inline constexpr std::string_view kTagSign = "\x01";

// The token's bytes as xgrammar sees them. It never allows one that has none.
std::string bytes_in_grammar(const Tokenizer& tokenizer, TokenId token);

// Things that follow each other.
struct Term {
  std::string text{};
  std::vector<int> rules{};  // Those that it cannot do without.

  Term& operator+=(const Term& next);
  friend Term operator+(Term first, const Term& next) { return first += next; }
};

std::string ebnf_string(std::string_view text);

Term literal(std::string_view text);

// From `least` to `most` of a term that is one rule or one class of characters.
Term repeated(const Term& one, int least, std::optional<int> most);

class TooLarge : public Error {
 public:
  using Error::Error;
};

// Each method that adds to it throws TooLarge past kMaxGrammarBytes.
class Rules {
 public:
  explicit Rules(const Tokenizer& tokenizer) : tokenizer_(tokenizer) {}

  // A rule that has no way yet, and so matches nothing. `options` are xgrammar's, in brackets.
  Term add(std::string options = "");
  void add_way(const Term& rule, Term way);

  Term any_of(std::vector<Term> ways);

  // One rule for each body. Compiling takes time for each rule that reads free text, so all uses
  // of such a body must share one.
  Term shared(const Term& body);

  // No group may have `?` or `*`: xgrammar would let "(ab+)?" match "b". It reads {0,1} rightly.
  // `size` is its characters with the counts written out, if they may be many.
  Term regex(std::string_view expression, std::int64_t size = 0);

  // Any text without these strings.
  Term text_without(const std::vector<std::string>& strings);

  // A tag of a markup: its token if it has one, or else its text.
  [[nodiscard]] Term tag(std::string_view text) const { return literal(bytes_of(text)); }
  [[nodiscard]] std::string bytes_of(std::string_view tag) const;

  // Whether any text matches.
  [[nodiscard]] bool can_match(const Term& term) const;

  // The grammar, without the ways that match nothing. The root can match.
  [[nodiscard]] std::string text(const Term& root) const;

 private:
  struct Rule {
    std::string options;
    std::vector<Term> ways{};
    bool can_match = false;
    std::vector<std::pair<int, int>> users{};  // A rule and its way, which wait for this one.
  };

  void settle(int rule);

  const Tokenizer& tokenizer_;
  std::vector<Rule> rules_;
  std::map<std::string, Term> shared_;
  std::size_t bytes_ = 0;
};

}  // namespace moerun::grammar
