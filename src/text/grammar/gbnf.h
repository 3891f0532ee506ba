// From llama.cpp's GBNF to xgrammar's EBNF, which is nearly the same.
#pragma once

#include <string>
#include <string_view>

namespace moerun::grammar {

// Rewrites what xgrammar would refuse or misread: an empty way, the dot, rules named `true` or
// `false`, and two escapes. Each line keeps its number, and a mistake stays for xgrammar to report.
std::string ebnf_of_gbnf(std::string_view text);

}  // namespace moerun::grammar
