#include "text/utf8.h"

#include <utf8proc.h>

#include <array>

#include "base/fail.h"

namespace moerun {
namespace {

// The length of the first character, or a negative number if it is not UTF-8.
utf8proc_ssize_t read_character(std::string_view text, utf8proc_int32_t& code_point) {
  return utf8proc_iterate(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                          &code_point);
}

}  // namespace

std::string_view pop_front(std::string_view& text) {
  const std::string_view character = first_character(text);
  text.remove_prefix(character.size());
  return character;
}

std::string_view pop_back(std::string_view& text) {
  const std::string_view character = last_character(text);
  text.remove_suffix(character.size());
  return character;
}

std::size_t count_characters(std::string_view text) {
  if (text.empty()) {
    return 0;
  }
  return text.size() - std::count_if(text.begin() + 1, text.end(), is_continuation);
}

char32_t code_point_of(std::string_view character) {
  utf8proc_int32_t code_point = 0;
  const bool is_valid = read_character(character, code_point) == std::ssize(character);
  return is_valid ? code_point : kReplacementCharacter;
}

std::string utf8_of(char32_t code_point) {
  std::array<utf8proc_uint8_t, 4> bytes{};
  const utf8proc_ssize_t length = utf8proc_encode_char(code_point, bytes.data());
  return std::string(reinterpret_cast<const char*>(bytes.data()), length);
}

std::size_t valid_prefix(std::string_view text) {
  std::size_t size = 0;
  utf8proc_int32_t ignored = 0;
  while (size < text.size()) {
    const auto length = read_character(text.substr(size), ignored);
    if (length < 0) {
      break;
    }
    size += length;
  }
  return size;
}

void require_utf8(std::string_view text) {
  if (const std::size_t valid = valid_prefix(text); valid < text.size()) {
    fail("the text is not valid UTF-8: byte 0x{:02X} at offset {}",
         static_cast<unsigned char>(text[valid]), valid);
  }
}

}  // namespace moerun
