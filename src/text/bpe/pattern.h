#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "text/bpe/file.h"

namespace moerun::bpe {

// A regular expression or a fixed string, to look for in valid UTF-8.
class Pattern {
 public:
  // From {"Regex": ...} or {"String": ...}.
  static Pattern read(const Field& field);
  static Pattern literal(std::string_view text, const std::string& place);

  // In PCRE2's syntax. Messages name the pattern by `place`.
  Pattern(std::string_view expression, std::string place);

  // Visits every match and every stretch between two, in order. Only a match can be empty.
  using Visitor = std::function<void(std::string_view part, bool is_match)>;
  void partition(std::string_view text, const Visitor& visit) const;

  [[nodiscard]] bool occurs_in(std::string_view text) const;
  [[nodiscard]] std::string replace(std::string_view text, std::string_view replacement) const;

 private:
  struct Compiled;
  std::shared_ptr<const Compiled> compiled_;
};

}  // namespace moerun::bpe
