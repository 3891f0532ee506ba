#pragma once

#include <string>
#include <string_view>

namespace moerun::bpe {

// Throws an Error with the offset of the first bad byte. Everything else here needs valid UTF-8.
void require_utf8(std::string_view text);

// The bytes of the character at either end of a text that is not empty.
std::string_view first_character(std::string_view text);
std::string_view last_character(std::string_view text);

struct NormalForm {
  bool composed;
  bool compatibility;
};
std::string to_normal_form(std::string_view text, NormalForm form);

// Byte-level vocabularies spell each byte as one printable character.
std::string spell_bytes(std::string_view bytes);

// The inverse. A token with any other character in it stands for itself.
std::string unspell_bytes(std::string_view token);

}  // namespace moerun::bpe
