// Python's view of UTF-8 text as code points. Stray bytes pass through unchanged.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace moerun::jinja {

// Removes one character from an end of a text that is not empty, and returns its bytes.
std::string_view pop_front(std::string_view& text);
std::string_view pop_back(std::string_view& text);

std::size_t count_characters(std::string_view text);

// The code point of a character, or U+FFFD if it is not UTF-8.
char32_t decode(std::string_view character);
std::string encode(char32_t code_point);

// The length of the longest prefix that is UTF-8.
std::size_t valid_prefix(std::string_view text);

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
