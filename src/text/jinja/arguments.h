#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace moerun::jinja {

struct Parameter {
  std::string_view name;
  std::optional<Value> fallback = std::nullopt;  // Without one, the argument is required.
};

struct Arguments {
  Values positional;
  std::vector<Dict::Entry> keywords;

  // Gives each name its argument, if there is one. Throws an Error if any argument is left over.
  [[nodiscard]] std::vector<const Value*> match(std::span<const std::string_view> names) const;

  // The value of each parameter, as in a call of a Python function.
  template <std::size_t N>
  [[nodiscard]] std::array<Value, N> bind(const Parameter (&parameters)[N]) const {
    std::array<Value, N> values;
    bind_into(parameters, values);
    return values;
  }

  void expect_none() const { bind_into({}, {}); }

 private:
  void bind_into(std::span<const Parameter> parameters, std::span<Value> values) const;
};

// A filter, a test or a method.
struct Builtin {
  std::string_view name;
  Value (*apply)(const Value& subject, const Arguments& arguments);
};

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name);

// Adapts a function of the subject alone.
template <auto kFunction>
Value without_arguments(const Value& subject, const Arguments& arguments) {
  arguments.expect_none();
  return std::invoke(kFunction, subject);
}

}  // namespace moerun::jinja
