#include "text/bpe/regex_syntax.h"

#include <algorithm>
#include <initializer_list>

#include "base/fail.h"
#include "text/utf8.h"

namespace moerun::bpe {
namespace {

bool is_punctuation(char c) {
  return std::string_view(R"( !"#$%&'()*+,-./:;<=>?@[\]^_`{|}~)").find(c) != std::string_view::npos;
}

// The first of `options` that the text starts with, or nothing.
std::string_view prefix_among(std::string_view text,
                              std::initializer_list<std::string_view> options) {
  const auto* found =
      std::ranges::find_if(options, [text](auto option) { return text.starts_with(option); });
  return found == options.end() ? std::string_view() : *found;
}

// The construct that the text starts with: an escape, the opening of a group or class, or a
// character.
std::string_view first_construct(std::string_view text, bool in_class) {
  if (!prefix_among(text, {"\\p{", "\\P{", "\\x{"}).empty()) {
    return text.substr(0, std::min(text.find('}'), text.size() - 1) + 1);
  }
  const std::string_view compound =
      in_class ? prefix_among(text, {"&&"})
               : prefix_among(text, {"(?:", "(?i:", "(?=", "(?!", "(?<=", "(?<!", "(?>", "(?", "(*",
                                     "{,", "}+", "}?", "[]", "[^]"});
  if (!compound.empty()) {
    return compound;
  }
  if (text.front() == '\\' && text.size() > 1) {
    return text.substr(0, 1 + first_character(text.substr(1)).size());
  }
  return first_character(text);
}

// Such as \p{L} or \P{Nd}. PCRE2 takes a script's name to include the script's extensions.
bool is_general_category(std::string_view escape) {
  return escape.size() >= 5 && escape.size() <= 6 &&
         std::string_view("CLMNPSZ").find(escape[3]) != std::string_view::npos;
}

bool means_the_same(std::string_view construct, bool in_class) {
  if (construct.starts_with("\\p") || construct.starts_with("\\P")) {
    return is_general_category(construct);
  }
  if (construct.starts_with('\\') && construct.size() > 1) {
    return is_punctuation(construct[1]) || construct.starts_with("\\x{") ||
           std::string_view("dDfnrtAzZ").find(construct[1]) != std::string_view::npos;
  }
  if (in_class) {
    return construct != "[" && construct != "&&";
  }
  return construct != "(?" &&
         prefix_among(construct, {"(*", "{,", "}+", "}?", "[]", "[^]"}).empty();
}

}  // namespace

std::string translate_regex(const Field& regex) {
  const std::string& source = regex.text();
  std::string translated;
  bool in_class = false;
  for (std::string_view rest = source; !rest.empty();) {
    const std::string_view construct = first_construct(rest, in_class);
    if (construct == "\\s") {  // PCRE2's \s also matches U+180E.
      translated += "\\p{White_Space}";
    } else if (construct == "\\S") {
      translated += "\\P{White_Space}";
    } else if (means_the_same(construct, in_class)) {
      translated += construct;
    } else {
      fail("{} uses {} at offset {}, which is not supported", regex.place(), construct,
           source.size() - rest.size());
    }
    in_class = in_class ? construct != "]" : construct == "[";
    rest.remove_prefix(construct.size());
  }
  return translated;
}

std::string escape_regex(std::string_view text) {
  std::string escaped;
  for (const char c : text) {
    if (is_punctuation(c)) {
      escaped += '\\';
    }
    escaped += c;
  }
  return escaped;
}

}  // namespace moerun::bpe
