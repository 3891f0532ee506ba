// Rebuilds the automata that xgrammar makes of a grammar's rules, so that its masks are quick.
//
// A mask costs time for each state that the parser is in, and for each token that may run past the
// end of a rule. As xgrammar leaves them, a large enum has thousands of states at once, and a
// string that is written as `char*` has every token run past `char`.
#pragma once

#include <functional>
#include <vector>

namespace xgrammar {
class Grammar;
}  // namespace xgrammar

namespace moerun::grammar {

// Makes the rules of an optimized grammar deterministic, where that takes few more states. With
// `joins_rules`, a rule also takes in those that it refers to, if they are regular and small.
// Returns the rules that a reply can still reach. `check` is called for each, and may throw.
std::vector<int> simplify_automata(xgrammar::Grammar& grammar, bool joins_rules,
                                   const std::function<void()>& check);

}  // namespace moerun::grammar
