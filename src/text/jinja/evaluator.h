#pragma once

#include <string>

#include "text/jinja/syntax.h"

namespace moerun::jinja {

// Runs a parsed template. Needs a Budget on this thread. Throws a LineError or a Rejection.
std::string evaluate_template(const Block& root, const Dict& variables);

}  // namespace moerun::jinja
