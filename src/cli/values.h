// Reads a value as it was typed, for a flag or in a chat. Each throws an Error that quotes it.
#pragma once

#include <optional>
#include <string_view>

#include "base/fail.h"
#include "base/parse_number.h"

namespace moerun::cli {

template <class Number>
Number number_within(std::string_view text, Number lowest, Number highest) {
  const std::optional<Number> number = parse_number<Number>(text);
  if (!number || !(*number >= lowest && *number <= highest)) {
    fail("'{}' is not a {}number from {} to {}", text, std::is_integral_v<Number> ? "whole " : "",
         lowest, highest);
  }
  return *number;
}

inline bool is_on(std::string_view text) {
  if (text != "on" && text != "off") {
    fail("'{}' is neither on nor off", text);
  }
  return text == "on";
}

}  // namespace moerun::cli
