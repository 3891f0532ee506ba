#include "text/jinja/strings.h"

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "text/jinja/access.h"
#include "text/jinja/printing.h"
#include "text/jinja/unicode.h"
#include "text/utf8.h"

namespace moerun::jinja {
namespace {

constexpr std::size_t kAbsent = std::string_view::npos;

enum class End { kLeft, kRight, kBoth };

std::size_t find_last(std::string_view text, std::string_view wanted) {
  for (std::size_t end = text.size() + 1; end-- > wanted.size();) {
    Budget::spend_bytes(wanted.size());
    if (text.substr(0, end).ends_with(wanted)) {
      return end - wanted.size();
    }
  }
  return kAbsent;
}

template <End kEnd>
Value strip(const Value& self, const Arguments& arguments) {
  const auto [chars] = arguments.bind({{"chars", Value::none()}});
  std::string_view text = self.text();
  const auto strip_end = [&text](const Value& set, auto strip_spaces, auto pop) {
    if (set.is(Kind::kNone)) {
      text = strip_spaces(text);
      return;
    }
    for (auto rest = text; !rest.empty() && find_text(set.text(), pop(rest)) != kAbsent;) {
      text = rest;
    }
  };
  if (kEnd != End::kRight) {
    strip_end(chars, strip_left, pop_front);
  }
  if (kEnd != End::kLeft) {
    strip_end(chars, strip_right, pop_back);
  }
  return text.size() == self.text().size() ? self : text;
}

// Removes the word at one end of a text that has no space there.
std::string_view pop_word(std::string_view& text, End end) {
  const std::string_view whole = text;
  const auto pop = end == End::kLeft ? pop_front : pop_back;
  for (auto rest = text; !rest.empty() && !is_space(code_point_of(pop(rest)));) {
    Budget::spend(1);
    text = rest;
  }
  return end == End::kLeft ? whole.substr(0, whole.size() - text.size())
                           : whole.substr(text.size());
}

// Removes the field at one end and its separator, if there is a separator.
std::optional<std::string_view> pop_field(std::string_view& text, std::string_view separator,
                                          End end) {
  if (separator.empty()) {
    fail("the separator is empty");
  }
  const std::size_t at = (end == End::kLeft ? find_text : find_last)(text, separator);
  if (at == kAbsent) {
    return std::nullopt;
  }
  const std::string_view before = text.substr(0, at);
  const std::string_view after = text.substr(at + separator.size());
  text = end == End::kLeft ? after : before;
  return end == End::kLeft ? before : after;
}

template <End kEnd>
Value split(const Value& self, const Arguments& arguments) {
  const auto [separator, limit] = arguments.bind({{"sep", Value::none()}, {"maxsplit", -1}});
  std::string_view text = self.text();
  Values parts;
  if (separator.is(Kind::kNone)) {
    while (!(text = (kEnd == End::kLeft ? strip_left : strip_right)(text)).empty()) {
      const bool is_last = std::ssize(parts) == limit.integer();
      parts.emplace_back(is_last ? std::exchange(text, {}) : pop_word(text, kEnd));
    }
  } else {
    while (std::ssize(parts) != limit.integer()) {
      const auto field = pop_field(text, separator.text(), kEnd);
      if (!field) {
        break;
      }
      parts.emplace_back(*field);
    }
    parts.emplace_back(text);
  }
  if (kEnd == End::kRight) {
    std::ranges::reverse(parts);
  }
  return Value::list(std::move(parts));
}

template <End kEnd>
Value partition(const Value& self, const Arguments& arguments) {
  const auto [separator] = arguments.bind({{"sep"}});
  std::string_view rest = self.text();
  const auto field = pop_field(rest, separator.text(), kEnd);
  Values parts = field ? Values{*field, separator, rest} : Values{self, "", ""};
  if (kEnd == End::kRight) {
    std::ranges::reverse(parts);
  }
  return Value::tuple(std::move(parts));
}

Value split_lines(const Value& self, const Arguments& arguments) {
  static constexpr std::u32string_view kBreaks = U"\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029";
  const auto [keep_ends] = arguments.bind({{"keepends", false}});
  Budget::spend(self.length());
  Values lines;
  std::string_view line = self.text();
  for (std::string_view rest = line; !rest.empty();) {
    const std::size_t size = line.size() - rest.size();
    if (rest.starts_with("\r\n")) {
      rest.remove_prefix(1);
    }
    if (kBreaks.find(code_point_of(pop_front(rest))) != kAbsent) {
      lines.emplace_back(line.substr(0, keep_ends.truth() ? line.size() - rest.size() : size));
      line = rest;
    }
  }
  if (!line.empty()) {
    lines.emplace_back(line);
  }
  return Value::list(std::move(lines));
}

Value replace(const Value& self, const Arguments& arguments) {
  const auto [old_text, new_text, limit] = arguments.bind({{"old"}, {"new"}, {"count", -1}});
  std::string_view rest = self.text();
  TextBuffer out;
  for (Integer done = 0; done != limit.integer(); ++done) {
    if (!old_text.text().empty()) {
      const auto field = pop_field(rest, old_text.text(), End::kLeft);
      if (!field) {
        break;
      }
      out += *field;
    } else if (done > 0) {
      if (rest.empty()) {
        break;
      }
      out += pop_front(rest);
    }
    out += new_text.text();
  }
  return (out += rest).view();
}

Value join(const Value& self, const Arguments& arguments) {
  const auto [parts] = arguments.bind({{"iterable"}});
  TextBuffer out;
  std::string_view separator;
  for (const Value& part : parts.collect()) {
    out += std::exchange(separator, self.text());
    out += part.text();
  }
  return out.view();
}

// The arguments of the methods that look for something between optional bounds.
struct Search {
  Search(const Value& self, const Arguments& arguments) {
    const auto [sub, start, end] =
        arguments.bind({{"sub"}, {"start", Value::none()}, {"end", Value::none()}});
    const auto length = static_cast<Integer>(self.length());
    const auto resolve = [length](const Value& bound, Integer fallback) {
      const Integer index = bound.is(Kind::kNone) ? fallback : bound.integer();
      return index < 0 ? std::max<Integer>(index + length, 0) : index;
    };
    wanted = sub;
    offset = resolve(start, 0);
    if (offset <= std::min(resolve(end, length), length)) {
      window = slice(self, start, end, Value::none());
    }
  }

  Value wanted;
  Integer offset;
  std::optional<Value> window;  // Absent if the bounds cross: then not even "" is found.
};

template <End kEnd>
bool has_affix(std::string_view text, std::string_view affix) {
  Budget::spend_bytes(affix.size());
  return kEnd == End::kLeft ? text.starts_with(affix) : text.ends_with(affix);
}

template <End kEnd>
Value has_any_affix(const Value& self, const Arguments& arguments) {
  const Search search(self, arguments);
  const auto matches = [&](const Value& affix) {
    return search.window && has_affix<kEnd>(search.window->text(), affix.text());
  };
  return search.wanted.is(Kind::kTuple) ? std::ranges::any_of(search.wanted.elements(), matches)
                                        : matches(search.wanted);
}

template <End kEnd>
Value remove_affix(const Value& self, const Arguments& arguments) {
  const auto [affix] = arguments.bind({{"affix"}});
  const std::string_view text = self.text();
  const std::size_t size = has_affix<kEnd>(text, affix.text()) ? affix.text().size() : 0;
  return text.substr(kEnd == End::kLeft ? size : 0, text.size() - size);
}

template <End kEnd>
Value find(const Value& self, const Arguments& arguments) {
  const Search search(self, arguments);
  if (!search.window) {
    return -1;
  }
  const std::string_view text = search.window->text();
  const std::size_t at = (kEnd == End::kLeft ? find_text : find_last)(text, search.wanted.text());
  Budget::spend_bytes(text.size());
  return at == kAbsent ? -1 : search.offset + count_characters(text.substr(0, at));
}

template <End kEnd>
Value index(const Value& self, const Arguments& arguments) {
  Value position = find<kEnd>(self, arguments);
  if (position.integer() < 0) {
    fail("the substring is not found");
  }
  return position;
}

Value count(const Value& self, const Arguments& arguments) {
  const Search search(self, arguments);
  if (!search.window) {
    return 0;
  }
  if (search.wanted.text().empty()) {
    return search.window->length() + 1;
  }
  int matches = 0;
  for (auto rest = search.window->text(); pop_field(rest, search.wanted.text(), End::kLeft);) {
    ++matches;
  }
  return matches;
}

template <Casing kCasing>
Value recase(const Value& self) {
  return change_case(self.text(), kCasing);
}

// Whether it has letters, all of them in the first case and not in the second.
template <Casing kCasing, Casing kOpposite>
bool is_in_case(const Value& self) {
  return equal(self, recase<kCasing>(self)) && !equal(self, recase<kOpposite>(self));
}

bool is_blank(const Value& self) {
  return self.truth() && strip_left(self.text()).empty();
}

constexpr Builtin kMethods[] = {
    {"capitalize", without_arguments<recase<Casing::kCapitalized>>},
    {"count", count},
    {"endswith", has_any_affix<End::kRight>},
    {"find", find<End::kLeft>},
    {"format", format_braces},
    {"index", index<End::kLeft>},
    {"islower", without_arguments<is_in_case<Casing::kLower, Casing::kUpper>>},
    {"isspace", without_arguments<is_blank>},
    {"isupper", without_arguments<is_in_case<Casing::kUpper, Casing::kLower>>},
    {"join", join},
    {"lower", without_arguments<recase<Casing::kLower>>},
    {"lstrip", strip<End::kLeft>},
    {"partition", partition<End::kLeft>},
    {"removeprefix", remove_affix<End::kLeft>},
    {"removesuffix", remove_affix<End::kRight>},
    {"replace", replace},
    {"rfind", find<End::kRight>},
    {"rindex", index<End::kRight>},
    {"rpartition", partition<End::kRight>},
    {"rsplit", split<End::kRight>},
    {"rstrip", strip<End::kRight>},
    {"split", split<End::kLeft>},
    {"splitlines", split_lines},
    {"startswith", has_any_affix<End::kLeft>},
    {"strip", strip<End::kBoth>},
    {"title", without_arguments<recase<Casing::kTitle>>},
    {"upper", without_arguments<recase<Casing::kUpper>>},
};

}  // namespace

std::size_t find_text(std::string_view text, std::string_view wanted) {
  const void* match = memmem(text.data(), text.size(), wanted.data(), wanted.size());
  const std::size_t at = match == nullptr ? kAbsent : static_cast<const char*>(match) - text.data();
  Budget::spend_bytes(std::min(at, text.size()) + wanted.size());
  return at;
}

const Builtin* find_string_method(std::string_view name) {
  return find_builtin(kMethods, name);
}

Value call_string_method(std::string_view name, const Value& text, Values arguments) {
  return find_string_method(name)->apply(text, {std::move(arguments), {}});
}

}  // namespace moerun::jinja
