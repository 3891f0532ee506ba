// Jinja's tests: what follows `is`.
#include "base/fail.h"
#include "text/jinja/builtins.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace moerun::jinja {
namespace {

template <Kind... kKinds>
bool is_any(const Value& value) {
  return (value.is(kKinds) || ...);
}

template <bool kTruth>
bool is_constant(const Value& value) {
  return value.is(Kind::kBool) && value.truth() == kTruth;
}

template <int kRemainder>
bool has_parity(const Value& value) {
  return equal(modulo(value, 2), kRemainder);
}

bool is_defined(const Value& value) {
  return !value.is(Kind::kUndefined);
}

// Jinja asks only for a length and items, which dicts and undefined values have too.
bool is_sequence(const Value& value) {
  return value.is_indexed() || is_any<Kind::kDict, Kind::kUndefined>(value);
}

bool is_iterable(const Value& value) {
  return is_sequence(value) || value.has_elements() || is_any<Kind::kGenerator, Kind::kLoop>(value);
}

Value is_lower(const Value& value) {
  return call_string_method("islower", to_string(value));
}

Value is_upper(const Value& value) {
  return call_string_method("isupper", to_string(value));
}

Value is_divisible(const Value& value, const Arguments& arguments) {
  const auto [divisor] = arguments.bind({{"num"}});
  return equal(modulo(value, divisor), 0);
}

Value is_same(const Value& value, const Arguments& arguments) {
  const auto [other] = arguments.bind({{"other"}});
  if (value.kind() != other.kind()) {
    return false;
  }
  if (is_any<Kind::kUndefined, Kind::kInt, Kind::kFloat, Kind::kString>(value)) {
    fail("'sameas' is not supported between two values of type {}", value.type_name());
  }
  return value.is_same_object(other) && equal(value, other);
}

constexpr Builtin kTests[] = {
    {"defined", without_arguments<is_defined>},
    {"string", without_arguments<is_any<Kind::kString>>},
    {"none", without_arguments<is_any<Kind::kNone>>},
    {"boolean", without_arguments<is_any<Kind::kBool>>},
    {"callable", without_arguments<is_any<Kind::kFunction, Kind::kLoop, Kind::kUndefined>>},
    {"divisibleby", is_divisible},
    {"escaped", without_arguments<&Value::is_markup>},
    {"even", without_arguments<has_parity<0>>},
    {"false", without_arguments<is_constant<false>>},
    {"float", without_arguments<is_any<Kind::kFloat>>},
    {"integer", without_arguments<is_any<Kind::kInt>>},
    {"iterable", without_arguments<is_iterable>},
    {"lower", without_arguments<is_lower>},
    {"mapping", without_arguments<is_any<Kind::kDict>>},
    {"number", without_arguments<&Value::is_number>},
    {"odd", without_arguments<has_parity<1>>},
    {"sameas", is_same},
    {"sequence", without_arguments<is_sequence>},
    {"true", without_arguments<is_constant<true>>},
    {"undefined", without_arguments<is_any<Kind::kUndefined>>},
    {"upper", without_arguments<is_upper>},
};

std::string_view comparison_symbol(std::string_view name) {
  static constexpr std::pair<std::string_view, std::string_view> kSymbols[] = {
      {"eq", "=="}, {"equalto", "=="}, {"ne", "!="},         {"lt", "<"}, {"lessthan", "<"},
      {"le", "<="}, {"gt", ">"},       {"greaterthan", ">"}, {"ge", ">="}};
  for (const auto& [word, symbol] : kSymbols) {
    if (word == name) {
      return symbol;
    }
  }
  return name;
}

}  // namespace

bool apply_test(std::string_view name, const Value& subject, const Arguments& arguments) {
  if (const Builtin* test = find_builtin(kTests, name)) {
    return test->apply(subject, arguments).truth();
  }
  if (const Comparison compare = find_comparison(comparison_symbol(name))) {
    return compare(subject, arguments.bind({{"other"}})[0]);
  }
  fail("the test '{}' is not supported", name);
}

}  // namespace moerun::jinja
