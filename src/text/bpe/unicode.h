// Unicode's normal forms, and the alphabet of byte-level vocabularies. Text is valid UTF-8.
#pragma once

#include <string>
#include <string_view>

namespace moerun::bpe {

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
