// The characters of UTF-8 text. A stray continuation byte counts with the character before it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>

namespace moerun {

inline constexpr char32_t kReplacementCharacter = 0xfffd;

inline bool is_continuation(char byte) {
  return (byte & 0xc0) == 0x80;
}

// The bytes of the character at either end of a text that is not empty.
inline std::string_view first_character(std::string_view text) {
  return {text.begin(), std::find_if_not(text.begin() + 1, text.end(), is_continuation)};
}

inline std::string_view last_character(std::string_view text) {
  return {std::find_if_not(text.rbegin(), text.rend() - 1, is_continuation).base() - 1, text.end()};
}

// The same, and the text loses it.
std::string_view pop_front(std::string_view& text);
std::string_view pop_back(std::string_view& text);

std::size_t count_characters(std::string_view text);

// U+FFFD if the character is not UTF-8.
char32_t code_point_of(std::string_view character);
std::string utf8_of(char32_t code_point);

// The length of the longest prefix that is UTF-8.
std::size_t valid_prefix(std::string_view text);

// Throws an Error with the offset of the first bad byte.
void require_utf8(std::string_view text);

}  // namespace moerun
