// Python's arithmetic, ordering and membership.
#pragma once

#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace moerun::jinja {

Value add(const Value& left, const Value& right);
Value subtract(const Value& left, const Value& right);
Value multiply(const Value& left, const Value& right);
Value divide(const Value& left, const Value& right);
Value floor_divide(const Value& left, const Value& right);
Value modulo(const Value& left, const Value& right);
Value power(const Value& left, const Value& right);

// Jinja's ~.
Value concatenate(const Value& left, const Value& right);

// int() of a number.
Value truncate(const Value& number);

bool less(const Value& left, const Value& right);
bool is_in(const Value& element, const Value& container);

using Comparison = bool (*)(const Value& left, const Value& right);

// For ==, !=, <, <=, >, >=, `in` and `not in`; otherwise null.
Comparison find_comparison(std::string_view symbol);

// A stable sort.
void sort_by_key(std::vector<Dict::Entry>& entries, bool descending);

// The elements of an iterable that must have exactly `count`.
Values unpack(const Value& iterable, std::size_t count);

// A string as it is, or a number of spaces.
Value indentation(const Value& width);

}  // namespace moerun::jinja
