#include "text/reply/element_tags.h"

#include <algorithm>

#include "text/take_prefix.h"

namespace moerun::reply {
namespace {

using Spelling = ElementTag::Spelling;

constexpr std::array kRoles{Role::block_start, Role::call_start, Role::key_start, Role::key_end,
                            Role::value_start, Role::value_end,  Role::call_end,  Role::block_end};

std::string_view trimmed(std::string_view text, std::string_view bytes) {
  text.remove_prefix(std::min(text.find_first_not_of(bytes), text.size()));
  return text.substr(0, text.find_last_not_of(bytes) + 1);
}

struct Parts {
  bool closes;
  std::string_view word;
  std::string_view name;
};

// Of `</word>`, `<word=name>`, `<word name="name">` and the like.
Parts parts_of(std::string_view tag) {
  tag = trimmed(tag, "<> \t\r");
  const bool closes = take_prefix(tag, "/");
  tag = trimmed(tag, " ");
  const std::string_view word = tag.substr(0, tag.find_first_of(" =\"'"));
  std::string_view name = trimmed(tag.substr(word.size()), " =");
  take_prefix(name, "name=");
  return {closes, word, trimmed(name, " \"'")};
}

bool is_near(std::string_view word, std::string_view other) {
  constexpr std::ptrdiff_t kLeastShared = 4;
  const auto alike = [](char left, char right) { return (left | 0x20) == (right | 0x20); };
  const auto shorter = std::min(std::ssize(word), std::ssize(other));
  const auto longer = std::max(std::ssize(word), std::ssize(other));
  const auto front =
      std::mismatch(word.begin(), word.end(), other.begin(), other.end(), alike).first -
      word.begin();
  const auto back =
      std::mismatch(word.rbegin(), word.rend(), other.rbegin(), other.rend(), alike).first -
      word.rbegin();
  // One is an end of the other, or they differ in two letters side by side.
  return shorter >= kLeastShared &&
         (std::max(front, back) == shorter || front + back >= std::max(longer - 2, kLeastShared));
}

bool has_name(Role role, const Syntax& syntax) {
  return !syntax.elements->name_end.empty() &&
         (role == Role::call_start || role == Role::key_start);
}

std::optional<ElementTag> read_exact(std::string_view text, Role role, const Syntax& syntax) {
  const std::string_view expected = text_of(role, syntax);
  const std::string_view end = has_name(role, syntax) ? syntax.elements->name_end : "";
  if (expected.empty() || !take_prefix(text, expected) || !text.ends_with(end)) {
    return std::nullopt;
  }
  const std::string_view name = trimmed(text.substr(0, text.size() - end.size()), " \"'");
  if (name.empty() != end.empty()) {
    return std::nullopt;
  }
  return ElementTag{role, Spelling::exact, std::string(name)};
}

}  // namespace

std::string_view text_of(Role role, const Syntax& syntax) {
  const ElementTags& tags = *syntax.elements;
  const std::array texts{syntax.block_starts[0], tags.call_start, tags.key_start, tags.key_end,
                         tags.value_start,       tags.value_end,  tags.call_end,  syntax.block_end};
  return texts.at(static_cast<int>(role));
}

std::optional<ElementTag> read_element_tag(std::string_view text, const Syntax& syntax) {
  for (const Role role : kRoles) {
    if (std::optional<ElementTag> tag = read_exact(text, role, syntax)) {
      return tag;
    }
  }
  const Parts parts = parts_of(text);
  const bool is_bracketed = text.starts_with('<') && text.ends_with('>');
  for (const Role role : kRoles) {
    const Parts expected = parts_of(text_of(role, syntax));
    const bool has_word = is_bracketed ? is_near(parts.word, expected.word)
                                       : !parts.word.empty() && parts.word == expected.word;
    if (has_word && parts.closes == expected.closes &&
        (parts.closes || parts.name.empty() != has_name(role, syntax))) {
      return ElementTag{role, Spelling::near, parts.closes ? "" : std::string(parts.name)};
    }
  }
  if (is_bracketed && parts.name.empty() && has_name(Role::key_start, syntax)) {
    return ElementTag{parts.closes ? Role::value_end : Role::key_start, Spelling::as_key,
                      std::string(parts.word)};
  }
  return std::nullopt;
}

bool has_near_word(std::string_view tag, std::string_view other) {
  return is_near(parts_of(tag).word, parts_of(other).word);
}

}  // namespace moerun::reply
