#pragma once

#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace moerun::jinja {

// The template's tree, with its variables resolved. Throws a LineError.
Block parse(std::vector<Token> tokens);

}  // namespace moerun::jinja
