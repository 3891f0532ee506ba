#include "text/jinja/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdio>

#include "text/jinja/budget.h"
#include "text/utf8.h"

namespace moerun::jinja {
namespace {

constexpr char32_t kDottedCapitalI = 0x130;
constexpr char32_t kIotaSubscript = 0x345;
constexpr char32_t kCapitalSigma = 0x3a3;
constexpr char32_t kIota = 0x3b9;

bool is_cased(char32_t code_point) {
  const auto category = utf8proc_category(code_point);
  return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

bool starts_with_cased(std::string_view text) {
  return !text.empty() && is_cased(code_point_of(pop_front(text)));
}

std::string to_lower(char32_t code_point, bool ends_word) {
  if (code_point == kDottedCapitalI) {
    return "i\u0307";
  }
  return code_point == kCapitalSigma && ends_word ? "\u03c2"
                                                  : utf8_of(utf8proc_tolower(code_point));
}

// Letters with no capital of their own, such as the sharp s, become those that they fold to.
std::string to_capital(char32_t code_point, bool as_title) {
  const auto convert = as_title ? utf8proc_totitle : utf8proc_toupper;
  std::array<utf8proc_int32_t, 4> folded{};
  const auto count =
      utf8proc_decompose_char(code_point, folded.data(), folded.size(), UTF8PROC_CASEFOLD, nullptr);
  const bool has_title =
      as_title && utf8proc_category(utf8proc_totitle(code_point)) == UTF8PROC_CATEGORY_LT;
  if (count < 2 || has_title || utf8proc_category(code_point) == UTF8PROC_CATEGORY_LU) {
    return utf8_of(convert(code_point));
  }
  std::string letters;
  for (int i = 0; i < count; ++i) {
    if (!as_title || i == 0 || !is_cased(folded[0])) {
      letters += utf8_of(convert(folded[i]));
    } else {
      letters += utf8_of(folded[i] == kIota ? kIotaSubscript : folded[i]);
    }
  }
  return letters;
}

}  // namespace

std::string python_escape(char32_t code_point) {
  const char* pattern = code_point > 0xffff ? "\\U%08x" : code_point > 0xff ? "\\u%04x" : "\\x%02x";
  std::array<char, 11> escape{};
  std::snprintf(escape.data(), escape.size(), pattern, static_cast<unsigned>(code_point));
  return escape.data();
}

bool is_space(char32_t code_point) {
  const utf8proc_property_t& property = *utf8proc_get_property(code_point);
  return property.category == UTF8PROC_CATEGORY_ZS ||
         property.bidi_class == UTF8PROC_BIDI_CLASS_WS ||
         property.bidi_class == UTF8PROC_BIDI_CLASS_B ||
         property.bidi_class == UTF8PROC_BIDI_CLASS_S;
}

bool is_printable(char32_t code_point) {
  const auto category = utf8proc_category(code_point);
  return code_point == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

bool is_foreign_digit(char32_t code_point) {
  return code_point > '9' && utf8proc_category(code_point) == UTF8PROC_CATEGORY_ND;
}

std::string_view strip_left(std::string_view text) {
  for (auto rest = text; !rest.empty() && is_space(code_point_of(pop_front(rest)));) {
    Budget::spend(1);
    text = rest;
  }
  return text;
}

std::string_view strip_right(std::string_view text) {
  for (auto rest = text; !rest.empty() && is_space(code_point_of(pop_back(rest)));) {
    Budget::spend(1);
    text = rest;
  }
  return text;
}

std::string change_case(std::string_view text, Casing casing) {
  Budget::spend(2 * text.size());
  std::string changed;
  bool after_cased = false;
  while (!text.empty()) {
    const std::string_view character = pop_front(text);
    const char32_t code_point = code_point_of(character);
    const bool as_title = (casing == Casing::kTitle && !after_cased) ||
                          (casing == Casing::kCapitalized && changed.empty());
    if (code_point == kReplacementCharacter) {
      changed += character;
    } else if (as_title || casing == Casing::kUpper) {
      changed += to_capital(code_point, as_title);
    } else {
      changed += to_lower(code_point, after_cased && !starts_with_cased(text));
    }
    after_cased = is_cased(code_point);
  }
  return changed;
}

}  // namespace moerun::jinja
