// Rewrites a regular expression in a few forms that xgrammar reads exactly. It would itself skip
// what it cannot enforce, and knows neither JSON's escapes nor how large the result will be.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "base/error.h"

namespace moerun::grammar {

inline constexpr std::size_t kMaxPatternBytes = 4096;
// Of characters and classes, with every counted repetition written out.
inline constexpr int kMaxPatternSize = 2000;

// The expression is sound, but no grammar of ours can hold to it.
class Unenforceable : public Error {
 public:
  using Error::Error;
};

enum class PatternUse : std::uint8_t {
  whole_text,
  // JSON Schema's `pattern`. With one anchor, any text may stand at the other end.
  bare_string,
  quoted_string,  // The same, between the quotes of a JSON string.
};

struct Pattern {
  std::string expression;
  std::int64_t size = 0;  // As kMaxPatternSize counts.

  // If all of it repeats one class of characters that need no escape. Where fixed text follows,
  // xgrammar then counts them, however many they are.
  struct Run {
    std::string characters;  // As a negated class of EBNF.
    int least = 0;
    std::optional<int> most;
  };
  std::optional<Run> run{};
};

// The syntax is ECMAScript's. Throws an Error that says what is wrong, and at which byte.
Pattern read_pattern(std::string_view source, PatternUse use);

}  // namespace moerun::grammar
