#pragma once

#include <charconv>
#include <memory>
#include <optional>
#include <string_view>

namespace moerun {

// Nothing unless the whole text is a decimal number that the type holds.
template <class Number>
std::optional<Number> parse_number(std::string_view text) {
  Number number{};
  const char* const last = std::to_address(text.end());
  const auto [end, error] = std::from_chars(std::to_address(text.begin()), last, number);
  return error == std::errc() && end == last ? std::optional(number) : std::nullopt;
}

}  // namespace moerun
