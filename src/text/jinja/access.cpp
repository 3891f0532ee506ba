#include "text/jinja/access.h"

#include <algorithm>

#include "base/fail.h"
#include "text/jinja/arguments.h"
#include "text/jinja/strings.h"
#include "text/utf8.h"

namespace moerun::jinja {
namespace {

// Python has these, so treating them as undefined would change what a template does.
constexpr std::string_view kUnsupportedStringMethods[] = {
    "casefold", "center",  "encode",    "expandtabs", "format_map",   "isalnum", "isalpha",
    "isascii",  "isdigit", "isdecimal", "isnumeric",  "isidentifier", "istitle", "isprintable",
    "ljust",    "rjust",   "maketrans", "swapcase",   "translate",    "zfill"};

constexpr std::string_view kUnsupportedNumberAttributes[] = {
    "as_integer_ratio", "bit_count", "bit_length", "conjugate", "denominator",
    "from_bytes",       "fromhex",   "hex",        "imag",      "is_integer",
    "numerator",        "real",      "to_bytes"};

// The sandbox hides these, even where the dict has such a key.
constexpr std::string_view kMutatingDictMethods[] = {"clear", "pop", "popitem", "setdefault",
                                                     "update"};

bool is_among(std::span<const std::string_view> names, std::string_view name) {
  return std::ranges::find(names, name) != names.end();
}

// A template may test whether such a method exists, but not call it.
Value failing_method(const Value& name, std::string_view reason) {
  return Value::function([name, reason](const Arguments&) -> Value {
    fail("the method '{}' {}", name.text(), reason);
  });
}

template <Kind kKind>
Value view(const Value& self) {
  return dict_view(self, kKind);
}

Value copy(const Value& self) {
  return self;
}

Value get(const Value& self, const Arguments& arguments) {
  const auto [key, fallback] = arguments.bind({{"key"}, {"default", Value::none()}});
  require_hashable(key);
  const Value* found = self.entries().find(key);
  return found != nullptr ? *found : fallback;
}

Value count(const Value& self, const Arguments& arguments) {
  const Value wanted = arguments.bind({{"value"}})[0];
  return std::ranges::count_if(self.elements(), [&](const Value& v) { return equal(v, wanted); });
}

Value index(const Value& self, const Arguments& arguments) {
  const Value wanted = arguments.bind({{"value"}})[0];
  const Values& elements = self.elements();
  const auto found =
      std::ranges::find_if(elements, [&](const Value& v) { return equal(v, wanted); });
  if (found == elements.end()) {
    fail("the value is not in the {}", self.type_name());
  }
  return found - elements.begin();
}

constexpr Builtin kDictMethods[] = {
    {"copy", without_arguments<copy>},
    {"get", get},
    {"items", without_arguments<view<Kind::kDictItems>>},
    {"keys", without_arguments<view<Kind::kDictKeys>>},
    {"values", without_arguments<view<Kind::kDictValues>>},
};

constexpr Builtin kListMethods[] = {
    {"copy", without_arguments<copy>},
    {"count", count},
    {"index", index},
};

const Builtin* find_method(const Value& subject, std::string_view name) {
  if (subject.is(Kind::kDict)) {
    return find_builtin(kDictMethods, name);
  }
  if (subject.is(Kind::kString)) {
    return find_string_method(name);
  }
  return subject.is_indexed() ? find_builtin(kListMethods, name) : nullptr;
}

std::optional<Value> find_attribute(const Value& subject, const Value& name) {
  if (subject.is(Kind::kLoop)) {
    return subject.loop_attribute(name);
  }
  if (subject.is(Kind::kNamespace)) {
    const Value* field = subject.fields().find(name);
    return field != nullptr ? *field : Value::undefined(name);
  }
  if ((subject.is(Kind::kString) && is_among(kUnsupportedStringMethods, name.text())) ||
      (subject.is(Kind::kDict) && name.text() == "fromkeys")) {
    return failing_method(name, "is not supported");
  }
  if (const Builtin* method = find_method(subject, name.text())) {
    if (subject.is_markup()) {
      return failing_method(name, "is not supported on a string marked safe");
    }
    return Value::function(
        [=](const Arguments& arguments) { return method->apply(subject, arguments); }, subject);
  }
  if (subject.is_number() && is_among(kUnsupportedNumberAttributes, name.text())) {
    fail("a number's attribute '{}' is not supported", name.text());
  }
  if (subject.is(Kind::kDict) && is_among(kMutatingDictMethods, name.text())) {
    return Value::undefined(name);
  }
  return std::nullopt;
}

// `count` characters, `step` apart, from the one at `first`.
Value pick_characters(const Value& string, std::int64_t first, std::int64_t step,
                      std::int64_t count) {
  std::string_view text = string.text();
  const auto length = static_cast<std::int64_t>(string.length());
  if (step == 1 && count == length) {
    return string;
  }
  if (step == 1 && std::ssize(text) == length) {
    return text.substr(first, count);
  }
  const auto skip = [&text](auto pop, std::int64_t characters) {
    Budget::spend(characters / 4);
    for (std::int64_t i = 0; i < characters; ++i) {
      pop(text);
    }
  };
  if (count == 1 && first > length / 2) {
    skip(pop_back, length - 1 - first);
    return pop_back(text);
  }
  const auto pop = step > 0 ? pop_front : pop_back;
  TextBuffer out;
  for (std::int64_t i = 0; i < count; ++i) {
    skip(pop, i > 0 ? std::abs(step) - 1 : step > 0 ? first : length - 1 - first);
    out += pop(text);
  }
  return out.view();
}

std::optional<Value> find_item(const Value& subject, const Value& key) {
  if (subject.is(Kind::kUndefined)) {
    subject.reject("something with attributes or items");
  }
  if (subject.is(Kind::kDict)) {
    const Value* found = subject.entries().find(key);
    return found != nullptr ? std::optional(*found) : std::nullopt;
  }
  if (!subject.is_indexed() || !key.is_integral()) {
    return std::nullopt;
  }
  const auto length = static_cast<Integer>(subject.length());
  if (key.integer() < -length || key.integer() >= length) {
    return std::nullopt;
  }
  const auto at = static_cast<std::int64_t>(key.integer() + (key.integer() < 0 ? length : 0));
  return subject.is(Kind::kString)
             ? pick_characters(subject, at, 1, 1).with_markup(subject.is_markup())
             : subject.elements()[at];
}

}  // namespace

Value attribute(const Value& subject, const Value& name) {
  if (auto found = find_attribute(subject, name)) {
    return std::move(*found);
  }
  auto found = find_item(subject, name);
  return found ? std::move(*found) : Value::undefined(name);
}

Value item(const Value& subject, const Value& key) {
  auto found = find_item(subject, key);
  if (!found && key.is(Kind::kString)) {
    found = find_attribute(subject, key);
  }
  return found ? std::move(*found) : Value::undefined(key);
}

Value slice(const Value& subject, const Value& start, const Value& stop, const Value& step) {
  if (!subject.is_indexed()) {
    subject.reject("a string or a list to slice");
  }
  const auto length = static_cast<std::int64_t>(subject.length());
  const auto bounded = [length](const Value& number) {
    return static_cast<std::int64_t>(
        std::clamp<Integer>(number.integer(), -length - 1, length + 1));
  };
  const std::int64_t stride = step.is(Kind::kNone) ? 1 : bounded(step);
  if (stride == 0) {
    fail("a slice's step cannot be zero");
  }
  const std::int64_t lowest = stride > 0 ? 0 : -1;
  const std::int64_t highest = lowest + length;
  const auto position = [&](const Value& bound, std::int64_t fallback) {
    if (bound.is(Kind::kNone)) {
      return fallback;
    }
    const std::int64_t at = bounded(bound);
    return std::clamp(at < 0 ? at + length : at, lowest, highest);
  };
  const std::int64_t first = position(start, stride > 0 ? lowest : highest);
  const std::int64_t end = position(stop, stride > 0 ? highest : lowest);
  const std::int64_t distance = stride > 0 ? end - first : first - end;
  const std::int64_t size = distance > 0 ? (distance - 1) / std::abs(stride) + 1 : 0;
  if (subject.is(Kind::kString)) {
    return pick_characters(subject, first, stride, size).with_markup(subject.is_markup());
  }
  Values elements(size);
  for (std::int64_t i = 0; i < size; ++i) {
    elements[i] = subject.elements()[first + i * stride];
  }
  return Value::sequence(subject.kind(), std::move(elements));
}

}  // namespace moerun::jinja
