#pragma once

#include <string>
#include <vector>

#include "text/jinja/syntax.h"

namespace moerun::jinja {

// As Template::render. Needs a Budget on this thread. Throws a LineError or a Rejection.
std::string evaluate_template(const Block& root, const Dict& variables,
                              std::vector<std::size_t>* message_ends);

}  // namespace moerun::jinja
