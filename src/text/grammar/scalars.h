// The terms of numbers and strings.
#pragma once

#include <string>
#include <vector>

#include "text/grammar/pattern.h"
#include "text/grammar/rules.h"
#include "text/grammar/shape.h"

namespace moerun::grammar {

// `types` has kInteger, and perhaps kFraction.
Term number_term(Rules& rules, const Shape& shape, Types types);

// How a string stands in a reply. As it is, it is JSON's.
struct Quoting {
  bool is_bare = false;  // It has no escapes.
  Term open = literal("\"");
  Term close = open;
  std::vector<std::string> ends{};  // What a bare string cannot hold. Each starts with '<'.

  [[nodiscard]] PatternUse pattern_use() const {
    return is_bare ? PatternUse::bare_string : PatternUse::quoted_string;
  }
};

Term string_term(Rules& rules, const Shape& shape, const Quoting& quoting);

// Nothing if it cannot be enforced, and the shape is not strict. `place` has the pattern.
std::optional<Pattern> pattern_at(const Field& place, std::string_view source, const Shape& shape,
                                  PatternUse use);

// With `closer` after it.
Term pattern_term(Rules& rules, const Pattern& pattern, const Term& closer);

}  // namespace moerun::grammar
