// Python's classes of characters, and its changes of case. Stray bytes pass through unchanged.
#pragma once

#include <string>
#include <string_view>

namespace moerun::jinja {

// \xe9, \u4e2d or \U0001f600.
std::string python_escape(char32_t code_point);

bool is_space(char32_t code_point);
bool is_printable(char32_t code_point);
bool is_foreign_digit(char32_t code_point);  // A decimal digit outside ASCII.

std::string_view strip_left(std::string_view text);
std::string_view strip_right(std::string_view text);

enum class Casing { kLower, kUpper, kCapitalized, kTitle };
std::string change_case(std::string_view text, Casing casing);

}  // namespace moerun::jinja
