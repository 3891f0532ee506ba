#pragma once

#include <string_view>

#include "text/jinja/syntax.h"

namespace moerun::jinja {

// The template's tree, with its variables resolved. Throws a LineError.
Block parse(std::string_view source);

}  // namespace moerun::jinja
