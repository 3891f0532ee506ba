#include "text/grammar/scalars.h"

#include <fmt/core.h>
#include <json_schema_converter.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

namespace moerun::grammar {
namespace {

constexpr int kMaxMultiples = 1000;

// Without a bound, a model could write digits for ever.
constexpr long double kLargestInteger = std::numeric_limits<std::int64_t>::max();
constexpr double kLargestFraction = 1e15;
constexpr std::string_view kInteger18 = "-?[1-9][0-9]{0,17}|0";
constexpr std::string_view kAnyNumber =
    R"(-?([1-9][0-9]{0,17}|0)(\.[0-9]{1,20}){0,1}([eE][-+]?[0-9]{1,2}){0,1})";

// Each character up to a string's least length needs a mask of its own, if it may be an escape.
constexpr int kFewCharacters = 8;

constexpr int kSchemeLength = 16;  // Of a URI that has a greatest length, with the colon.

constexpr std::string_view kDate =
    R"(([12]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|)"
    R"((0[13578]|1[02])-31)|([12]\d(0[48]|[2468][048]|[13579][26])|2000)-02-29))";
constexpr std::string_view kTime =
    R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[-+]([01]\d|2[0-3]):[0-5]\d))";
constexpr std::string_view kHost = R"(([a-zA-Z0-9]+(-[a-zA-Z0-9]+)*\.)+[a-zA-Z][a-zA-Z]+)";
constexpr std::string_view kByte = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
constexpr std::string_view kClock = R"(T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S))";

struct Format {
  std::string_view name;
  std::string expression;
  Count length;  // Of what that matches.
};

// The usual forms of the formats that validators check. Any other format is only a remark.
const Format* format_named(std::string_view name) {
  static const auto formats = std::to_array<Format>({
      {"date", std::string(kDate), {10, 10}},
      {"time", std::string(kTime), {9, 21}},
      {"date-time", fmt::format("{}T{}", kDate, kTime), {20, 32}},
      {"duration",
       fmt::format(R"(P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({0})?|{0}|\d+W))", kClock),
       {3}},
      {"email", fmt::format(R"([-+\w]+(\.[-+\w]+)*@{})", kHost), {6}},
      {"hostname", std::string(kHost), {4}},
      {"ipv4", fmt::format(R"({0}\.{0}\.{0}\.{0})", kByte), {7, 15}},
      {"ipv6",
       "([0-9a-f]{1,4}:){7}[0-9a-f]{1,4}|([0-9a-f]{1,4}(:[0-9a-f]{1,4}){0,3})?::"
       "([0-9a-f]{1,4}(:[0-9a-f]{1,4}){0,2})?",
       {2, 39}},
      {"uri",
       R"([a-z][-+.a-z0-9]*:([-\w.~!$&'()*+,;=:@/?]|%[0-9a-fA-F]{2})+(#[-\w.~/?=&]*)?)",
       {3}},
      {"uuid", "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}", {36, 36}},
  });
  const auto* found = std::ranges::find(formats, name, &Format::name);
  return found == formats.end() ? nullptr : found;
}

// xgrammar writes these between anchors, and with the "(...)?" that it misreads.
Term range_term(Rules& rules, std::string expression) {
  for (std::size_t at = 0; (at = expression.find(")?", at)) != std::string::npos;) {
    expression.replace(at, 2, "){0,1}");
  }
  return rules.regex(std::string_view(expression).substr(1, expression.size() - 2));
}

// What the number is a multiple of, if that is whole.
std::optional<std::int64_t> step_of(const Shape& shape) {
  std::optional<std::int64_t> step;
  for (const Field& multiple : shape.all("multipleOf")) {
    const double value = multiple.number();
    if (value <= 0) {
      multiple.must_be("above 0");
    }
    if (step || value != std::trunc(value) || value > kLargestFraction) {
      shape.cannot_enforce(multiple, "only one whole number can be");
    } else {
      step = static_cast<std::int64_t>(value);
    }
  }
  return step;
}

Term integer_term(Rules& rules, const Shape& shape, std::int64_t step) {
  const std::optional<Bound> lower = shape.lower_bound();
  const std::optional<Bound> upper = shape.upper_bound();
  long double first = -kLargestInteger;
  long double last = kLargestInteger;
  if (lower) {
    first = std::max(first,
                     lower->is_exclusive ? std::floor(lower->value) + 1 : std::ceil(lower->value));
  }
  if (upper) {
    last = std::min(last,
                    upper->is_exclusive ? std::ceil(upper->value) - 1 : std::floor(upper->value));
  }
  if (first > last) {
    return rules.add();
  }
  const auto low = static_cast<std::int64_t>(first);
  const auto high = static_cast<std::int64_t>(last);
  if (step > 1 && (last - first) / step < kMaxMultiples) {
    std::vector<Term> multiples;
    for (std::int64_t factor = low / step; factor <= high / step; ++factor) {
      if (factor * step >= low && factor * step <= high) {
        multiples.push_back(literal(std::to_string(factor * step)));
      }
    }
    return rules.any_of(std::move(multiples));
  }
  if (step > 1) {
    shape.cannot_enforce_any(
        {"multipleOf"}, fmt::format("it needs bounds that leave up to {} values", kMaxMultiples));
  }
  return lower || upper ? range_term(rules, xgrammar::GenerateRangeRegex(low, high))
                        : rules.regex(kInteger18);
}

// With the closing quote. The lookahead spares xgrammar most tokens that run past it.
Term long_json_string(Rules& rules, int least) {
  constexpr std::string_view kCharacter =
      R"(([ !#-\[\]-\x7f\u0081-\u07ff\u0801-\ud7ff\ue000-\uffff\u{10001}-\u{10ffff}]|)"
      R"(\\(["\\bfnrt]|u[0-9a-cA-CeEfF][0-9a-fA-F]{3})))";
  const std::string start = least == 0 ? "" : fmt::format("{}{{{}}}", kCharacter, least);
  const std::string whole = fmt::format("{}{}*\"", start, kCharacter);
  return rules.shared({fmt::format(R"(Regex({}) (=[,:=)\]}} \n]))", ebnf_string(whole))});
}

// What follows the opening.
Term string_of_length(Rules& rules, const Count& length, const Quoting& quoting) {
  const Term character{quoting.is_bare ? R"([^<\u0000-\u001f\ud800-\udfff])"
                                       : R"([^"\\\u0000-\u001f\ud800-\udfff])"};
  if (length.most || length.least > kFewCharacters) {
    return rules.shared(repeated(character, length.least, length.most) + quoting.close);
  }
  if (!quoting.is_bare) {
    return long_json_string(rules, length.least);
  }
  std::vector<std::string> ends = quoting.ends;
  ends.emplace_back(kTagSign);
  const Term start = repeated(character, length.least, length.least);
  return (length.least == 0 ? start : rules.shared(start)) + rules.text_without(ends) +
         quoting.close;
}

// Narrows the run to the length, and returns false if nothing is left.
bool fit(Pattern::Run& run, const Count& length) {
  run.least = std::max(run.least, length.least);
  if (length.most) {
    run.most = std::min(run.most.value_or(*length.most), *length.most);
  }
  return run.least <= run.most.value_or(run.least);
}

// What follows the opening, if every string of it has that length.
std::optional<Term> string_of_format(Rules& rules, const Format& format, const Count& length,
                                     const Quoting& quoting) {
  const auto term = [&](std::string_view expression, const Term& closer) {
    return pattern_term(rules, read_pattern(expression, quoting.pattern_use()), closer);
  };
  const int most = length.most.value_or(INT32_MAX);
  if (length.least > format.length.least) {
    return std::nullopt;
  }
  if (most >= format.length.most.value_or(INT32_MAX)) {
    return term(format.expression, quoting.close);
  }
  if (format.name != "uri" || most < 2 * kSchemeLength) {
    return std::nullopt;
  }
  // As pydantic's URLs have it. Only runs of one class can be counted that far.
  const Term scheme =
      Term{"[a-z]"} + term(fmt::format("[-+.a-z0-9]{{0,{}}}", kSchemeLength - 2), literal(":"));
  return scheme + term(fmt::format(R"([-\w.~!$&'()*+,;=:@/?%#]{{1,{}}})", most - kSchemeLength),
                       quoting.close);
}

}  // namespace

Term number_term(Rules& rules, const Shape& shape, Types types) {
  const std::optional<std::int64_t> step = step_of(shape);
  if (step || (types & kFraction) == 0) {
    return integer_term(rules, shape, step.value_or(1));
  }
  if (!shape.lower_bound() && !shape.upper_bound()) {
    return rules.regex(kAnyNumber);
  }
  const Bound lower = shape.lower_bound().value_or(Bound{-kLargestFraction});
  const Bound upper = shape.upper_bound().value_or(Bound{kLargestFraction});
  const double low = std::max(static_cast<double>(lower.value), -kLargestFraction);
  const double high = std::min(static_cast<double>(upper.value), kLargestFraction);
  const std::string expression =
      xgrammar::GenerateFloatRangeRegex(low, high, lower.is_exclusive, upper.is_exclusive);
  if (expression != "^()$") {
    return range_term(rules, expression);
  }
  // It writes six decimals, so a range may have values and none of those.
  const auto middle = static_cast<double>(lower.value / 2 + upper.value / 2);
  const bool is_inside = (middle > lower.value || (middle == lower.value && !lower.is_exclusive)) &&
                         (middle < upper.value || (middle == upper.value && !upper.is_exclusive));
  return is_inside ? literal(Json(middle).dump()) : rules.add();
}

std::optional<Pattern> pattern_at(const Field& place, std::string_view source, const Shape& shape,
                                  PatternUse use) {
  try {
    return read_pattern(source, use);
  } catch (const Unenforceable& error) {
    shape.cannot_enforce(place, error.what());
    return std::nullopt;
  } catch (const Error& error) {
    place.reject(fmt::format("is no regular expression: {}", error.what()));
  }
}

Term pattern_term(Rules& rules, const Pattern& pattern, const Term& closer) {
  if (const auto& run = pattern.run; run && !closer.text.empty()) {
    return rules.shared(repeated({run->characters}, run->least, run->most) + closer);
  }
  return rules.regex(pattern.expression, pattern.size) + closer;
}

Term string_term(Rules& rules, const Shape& shape, const Quoting& quoting) {
  const Count length = shape.count("minLength", "maxLength");
  if (length.least > length.most.value_or(length.least)) {
    return rules.add();
  }
  std::optional<Pattern> pattern;
  for (const Field& given : shape.all("pattern")) {
    if (pattern) {
      shape.cannot_enforce(given, "the string has another pattern");
    } else {
      pattern = pattern_at(given, given.text(), shape, quoting.pattern_use());
    }
  }
  for (const Field& given : shape.all("format")) {
    if (const Format* format = format_named(given.text()); format != nullptr && !pattern) {
      if (const std::optional<Term> rest = string_of_format(rules, *format, length, quoting)) {
        return quoting.open + *rest;
      }
      shape.cannot_enforce(given, "it might break minLength or maxLength");
    }
  }
  if (!pattern) {
    return quoting.open + string_of_length(rules, length, quoting);
  }
  if (!pattern->run) {
    shape.cannot_enforce_any({"minLength", "maxLength"},
                             "the string has a pattern, so put its length there");
  } else if (!fit(*pattern->run, length)) {
    return rules.add();
  }
  return quoting.open + pattern_term(rules, *pattern, quoting.close);
}

}  // namespace moerun::grammar
