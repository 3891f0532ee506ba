#pragma once

#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace moerun::jinja {

struct Token {
  enum class Type { kText, kName, kSymbol, kString, kNumber, kEnd };

  Type type;
  int line;
  Value value;  // The delimiters {{, }}, {% and %} are symbols.
};

// Applies whitespace control with trim_blocks and lstrip_blocks on, and drops comments. The last
// token is of type kEnd.
std::vector<Token> split_tokens(std::string_view source);

}  // namespace moerun::jinja
