#include "text/jinja/operators.h"

#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace moerun::jinja {
namespace {

// Products of two such numbers may overflow, but no sum, difference or quotient does.
constexpr Integer kIntegerLimit = Integer{1} << 126;

Value checked(Integer result, bool overflowed = false) {
  if (overflowed || result >= kIntegerLimit || result <= -kIntegerLimit) {
    fail("integers beyond 126 bits are not supported");
  }
  return result;
}

bool both_integral(const Value& left, const Value& right) {
  return left.is_integral() && right.is_integral();
}

bool is_list_or_tuple(const Value& value) {
  return value.is(Kind::kList) || value.is(Kind::kTuple);
}

void require_same_kind(const Value& left, const Value& right) {
  if (left.kind() != right.kind()) {
    right.reject(fmt::format("another {}", left.type_name()));
  }
}

void require_nonzero(const Value& divisor) {
  if (divisor.real() == 0) {
    fail("division by zero");
  }
}

Value repeat(const Value& sequence, Integer count) {
  count = sequence.length() == 0 ? 0 : std::clamp<Integer>(count, 0, kMaxMemoryBytes);
  if (sequence.is(Kind::kString)) {
    TextBuffer out;
    for (Integer i = 0; i < count; ++i) {
      out += sequence.text();
    }
    return Value(out.view()).with_markup(sequence.is_markup());
  }
  const std::size_t size = static_cast<std::size_t>(count) * sequence.length();
  const Budget::Allocation allocation(size * sizeof(Value));
  Values elements(size);
  for (std::size_t i = 0; i < size; ++i) {
    elements[i] = sequence.elements()[i % sequence.length()];
  }
  return Value::sequence(sequence.kind(), std::move(elements));
}

// The remainder has the sign of the divisor.
template <class T>
T floored(T remainder, T divisor) {
  return remainder != 0 && (remainder < 0) != (divisor < 0) ? remainder + divisor : remainder;
}

bool less_or_equal(const Value& left, const Value& right) {
  return less(left, right) || equal(left, right);
}

}  // namespace

Value add(const Value& left, const Value& right) {
  if (left.is(Kind::kString)) {
    require_same_kind(left, right);
    if (left.is_markup() || right.is_markup()) {
      return escape_html(left).followed_by(escape_html(right)).with_markup(true);
    }
    return left.followed_by(right);
  }
  if (is_list_or_tuple(left)) {
    require_same_kind(left, right);
    const Budget::Allocation allocation((left.length() + right.length()) * sizeof(Value));
    Values elements(left.length() + right.length());
    std::ranges::copy(right.elements(), std::ranges::copy(left.elements(), elements.begin()).out);
    return Value::sequence(left.kind(), std::move(elements));
  }
  if (!left.is_number()) {
    left.reject("a string, a list or a number before +");
  }
  return both_integral(left, right) ? checked(left.integer() + right.integer())
                                    : left.real() + right.real();
}

Value subtract(const Value& left, const Value& right) {
  return both_integral(left, right) ? checked(left.integer() - right.integer())
                                    : left.real() - right.real();
}

Value multiply(const Value& left, const Value& right) {
  if (left.is(Kind::kString) || is_list_or_tuple(left)) {
    return repeat(left, right.integer());
  }
  if (right.is(Kind::kString) || is_list_or_tuple(right)) {
    return repeat(right, left.integer());
  }
  if (!both_integral(left, right)) {
    return left.real() * right.real();
  }
  Integer product = 0;
  const bool overflowed = __builtin_mul_overflow(left.integer(), right.integer(), &product);
  return checked(product, overflowed);
}

Value divide(const Value& left, const Value& right) {
  require_nonzero(right);
  return left.real() / right.real();
}

Value floor_divide(const Value& left, const Value& right) {
  require_nonzero(right);
  if (both_integral(left, right)) {
    return (left.integer() - modulo(left, right).integer()) / right.integer();
  }
  const double dividend = left.real();
  const double quotient = std::round((dividend - modulo(left, right).real()) / right.real());
  return std::copysign(quotient, dividend / right.real());
}

Value modulo(const Value& left, const Value& right) {
  if (left.is(Kind::kString)) {
    return format_percent(left, right);
  }
  require_nonzero(right);
  if (both_integral(left, right)) {
    return floored(left.integer() % right.integer(), right.integer());
  }
  return std::copysign(floored(std::fmod(left.real(), right.real()), right.real()), right.real());
}

Value power(const Value& left, const Value& right) {
  if (both_integral(left, right) && right.integer() >= 0) {
    Value product = 1;
    for (Integer i = 0; i < right.integer(); ++i) {
      Budget::spend(1);
      product = multiply(product, left);
    }
    return product;
  }
  const double result = std::pow(left.real(), right.real());
  if (!std::isfinite(result)) {
    fail("the power is not a finite real number");
  }
  return result;
}

Value concatenate(const Value& left, const Value& right) {
  return to_string(left).followed_by(to_string(right));
}

Value truncate(const Value& number) {
  if (number.is_integral()) {
    return number.integer();
  }
  const bool fits = std::abs(number.real()) < static_cast<double>(kIntegerLimit);
  return checked(fits ? static_cast<Integer>(number.real()) : 0, !fits);
}

bool less(const Value& left, const Value& right) {
  Budget::spend(1);
  if (left.is(Kind::kString)) {
    require_same_kind(left, right);
    Budget::spend_bytes(std::min(left.text().size(), right.text().size()));
    return left.text() < right.text();  // UTF-8 sorts as its code points do.
  }
  if (is_list_or_tuple(left)) {
    require_same_kind(left, right);
    const auto [ours, theirs] = std::ranges::mismatch(left.elements(), right.elements(), equal);
    return theirs != right.elements().end() &&
           (ours == left.elements().end() || less(*ours, *theirs));
  }
  return both_integral(left, right) ? left.integer() < right.integer() : left.real() < right.real();
}

bool is_in(const Value& element, const Value& container) {
  if (container.is(Kind::kString)) {
    return find_text(container.text(), element.text()) != std::string_view::npos;
  }
  if (container.is(Kind::kDict)) {
    require_hashable(element);
    return container.entries().find(element) != nullptr;
  }
  const Stream next = container.iterate();
  while (const auto candidate = next()) {
    if (equal(*candidate, element)) {
      return true;
    }
  }
  return false;
}

Comparison find_comparison(std::string_view symbol) {
  static constexpr std::pair<std::string_view, Comparison> kComparisons[] = {
      {"==", equal},
      {"!=", [](const Value& a, const Value& b) { return !equal(a, b); }},
      {"<", less},
      {"<=", less_or_equal},
      {">", [](const Value& a, const Value& b) { return less(b, a); }},
      {">=", [](const Value& a, const Value& b) { return less_or_equal(b, a); }},
      {"in", is_in},
      {"not in", [](const Value& a, const Value& b) { return !is_in(a, b); }},
  };
  for (const auto& [name, comparison] : kComparisons) {
    if (name == symbol) {
      return comparison;
    }
  }
  return nullptr;
}

void sort_by_key(std::vector<Dict::Entry>& entries, bool descending) {
  std::vector<const Dict::Entry*> order(entries.size());
  std::ranges::transform(entries, order.begin(), [](const Dict::Entry& entry) { return &entry; });
  std::ranges::stable_sort(order, [descending](const Dict::Entry* a, const Dict::Entry* b) {
    return descending ? less(b->first, a->first) : less(a->first, b->first);
  });
  std::vector<Dict::Entry> sorted(entries.size());
  std::ranges::transform(order, sorted.begin(), [](const Dict::Entry* entry) { return *entry; });
  entries = std::move(sorted);
}

Values unpack(const Value& iterable, std::size_t count) {
  Values elements = iterable.collect();
  if (elements.size() != count) {
    fail("expected {} values to unpack, found {}", count, elements.size());
  }
  return elements;
}

Value indentation(const Value& width) {
  return width.is(Kind::kString) ? width : repeat(" ", width.integer());
}

}  // namespace moerun::jinja
