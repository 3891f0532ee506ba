// The filters that work on strings and numbers.
#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/fail.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"
#include "text/jinja/unicode.h"
#include "text/utf8.h"

namespace moerun::jinja {
namespace {

Value with_default(const Value& value, const Arguments& arguments) {
  const auto [fallback, if_false] = arguments.bind({{"default_value", ""}, {"boolean", false}});
  return value.is(Kind::kUndefined) || (if_false.truth() && !value.truth()) ? fallback : value;
}

Value mark_safe(const Value& value) {
  return to_string(value).with_markup(true);
}

template <Casing kCasing>
Value recase(const Value& value) {
  return Value(change_case(to_string(value).text(), kCasing)).with_markup(value.is_markup());
}

// Unlike the string method, this starts a word only after a space, a hyphen or an open bracket.
Value title(const Value& value) {
  static constexpr std::u32string_view kOpeners = U"-({[<";
  const Value text = to_string(value);
  const auto is_gap = [](char32_t c) { return is_space(c) || kOpeners.find(c) != kOpeners.npos; };
  TextBuffer out;
  for (std::string_view rest = text.text(); !rest.empty();) {
    const std::string_view first = pop_front(rest);
    const std::string_view tail = rest;
    if (!is_gap(code_point_of(first))) {
      for (auto ahead = rest; !ahead.empty() && !is_gap(code_point_of(pop_front(ahead)));) {
        rest = ahead;
      }
    }
    out += change_case(first, Casing::kUpper);
    out += change_case(tail.substr(0, tail.size() - rest.size()), Casing::kLower);
  }
  return out.view();
}

Value trim(const Value& value, const Arguments& arguments) {
  return find_string_method("strip")
      ->apply(to_string(value), arguments)
      .with_markup(value.is_markup());
}

Value replace(const Value& value, const Arguments& arguments) {
  const auto [old_text, new_text, count] =
      arguments.bind({{"old"}, {"new"}, {"count", Value::none()}});
  return call_string_method(
      "replace", to_string(value),
      {to_string(old_text), to_string(new_text), count.is(Kind::kNone) ? -1 : count});
}

Value indent(const Value& value, const Arguments& arguments) {
  const auto [width, first, blank] =
      arguments.bind({{"width", 4}, {"first", false}, {"blank", false}});
  const Value margin = indentation(width);
  const Value lines = call_string_method("splitlines", value.followed_by("\n"));
  TextBuffer out;
  bool is_first = true;
  for (const Value& line : lines.elements()) {
    out += is_first ? "" : "\n";
    if (is_first ? first.truth() : line.truth() || blank.truth()) {
      out += margin.text();
    }
    out += line.text();
    is_first = false;
  }
  return Value(out.view()).with_markup(value.is_markup());
}

Value format(const Value& pattern, const Arguments& arguments) {
  Arguments{{}, arguments.keywords}.expect_none();
  return format_percent(to_string(pattern), Value::tuple(arguments.positional));
}

// Drops what Python allows in a number and from_chars does not.
std::string bare_digits(std::string_view text) {
  text = strip_left(strip_right(text));
  Budget::spend(text.size());
  for (std::string_view rest = text; !rest.empty();) {
    if (is_foreign_digit(code_point_of(pop_front(rest)))) {
      fail("reading digits other than 0 to 9 is not supported");
    }
  }
  const auto is_digit = [&](std::size_t i) {
    return i < text.size() && text[i] >= '0' && text[i] <= '9';
  };
  std::string digits;
  for (std::size_t i = text.starts_with('+') && !text.starts_with("+-"); i < text.size(); ++i) {
    if (text[i] != '_' || !is_digit(i - 1) || !is_digit(i + 1)) {
      digits += text[i];
    }
  }
  return digits;
}

// The T that a string spells, if it does.
template <class T>
std::optional<T> read_number(const Value& value) {
  if (value.is(Kind::kUndefined)) {
    value.reject("a number");
  }
  if (!value.is(Kind::kString)) {
    return std::nullopt;
  }
  const std::string digits = bare_digits(value.text());
  T number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  if (error == std::errc::invalid_argument || end != digits.data() + digits.size()) {
    return std::nullopt;
  }
  if (error != std::errc()) {
    fail("a string holds a number that is out of range");
  }
  return number;
}

std::optional<double> to_real(const Value& value) {
  return value.is_number() ? value.real() : read_number<double>(value);
}

Value to_int(const Value& value, const Arguments& arguments) {
  const auto [fallback] = arguments.bind({{"default", 0}});
  if (value.is_integral()) {
    return value.integer();
  }
  if (const auto integer = read_number<std::int64_t>(value)) {
    return *integer;
  }
  const auto real = to_real(value);
  return real && std::isfinite(*real) ? truncate(*real) : fallback;
}

Value to_float(const Value& value, const Arguments& arguments) {
  const auto [fallback] = arguments.bind({{"default", 0.0}});
  const auto real = to_real(value);
  return real ? *real : fallback;
}

Value absolute(const Value& value) {
  return value.is_integral() ? Value(std::max(value.integer(), -value.integer()))
                             : std::abs(value.real());
}

Value round_number(const Value& value, const Arguments& arguments) {
  constexpr int kMaxDecimals = 22;  // Higher powers of ten are not exact.
  const auto [precision, method] = arguments.bind({{"precision", 0}, {"method", "common"}});
  if (precision.integer() < 0 || precision.integer() > kMaxDecimals) {
    fail("rounding is supported to between 0 and {} decimals", kMaxDecimals);
  }
  const auto decimals = static_cast<int>(precision.integer());
  if (method.text() == "common") {
    // Printing rounds the exact binary value, ties to even, as Python does.
    return value.is_integral() ? Value(value.integer())
                               : *to_real(fmt::format("{:.{}f}", value.real(), decimals));
  }
  if (method.text() != "ceil" && method.text() != "floor") {
    fail("the rounding method must be common, ceil or floor");
  }
  const double scale = std::pow(10.0, decimals);
  const double scaled = value.real() * scale;
  return divide(truncate(method.text() == "ceil" ? std::ceil(scaled) : std::floor(scaled)), scale);
}

constexpr Builtin kFilters[] = {
    {"abs", without_arguments<absolute>},
    {"capitalize", without_arguments<recase<Casing::kCapitalized>>},
    {"d", with_default},
    {"default", with_default},
    {"e", without_arguments<escape_html>},
    {"escape", without_arguments<escape_html>},
    {"float", to_float},
    {"format", format},
    {"indent", indent},
    {"int", to_int},
    {"lower", without_arguments<recase<Casing::kLower>>},
    {"replace", replace},
    {"round", round_number},
    {"safe", without_arguments<mark_safe>},
    {"string", without_arguments<to_string>},
    {"title", without_arguments<title>},
    {"tojson", to_json},
    {"trim", trim},
    {"upper", without_arguments<recase<Casing::kUpper>>},
};

}  // namespace

Value apply_filter(std::string_view name, const Value& subject, const Arguments& arguments) {
  for (const auto table : {std::span<const Builtin>(kFilters), collection_filters()}) {
    if (const Builtin* filter = find_builtin(table, name)) {
      return filter->apply(subject, arguments);
    }
  }
  fail("the filter '{}' is not supported", name);
}

}  // namespace moerun::jinja
