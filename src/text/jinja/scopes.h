#pragma once

#include "text/jinja/syntax.h"

namespace moerun::jinja {

// Gives each scope its slots and each variable its address. As in Jinja, the text decides these:
// a scope has its own copy of every variable that it assigns anywhere, so that an assignment in a
// loop is seen neither outside it nor in the next turn.
void resolve_scopes(Block& root);

}  // namespace moerun::jinja
