// JSON and Python values, as models write them.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/schema.h"

namespace moerun::reply {

constexpr std::size_t kMaxNameBytes = 256;  // Of a function or an argument.

// Well within what parse_json takes, since a client sends the call back inside a request.
inline constexpr int kMaxDepth = 100;

// Unlike a Json, it keeps a number's digits, and adding a key takes constant time.
struct Literal {
  Type type = Type::null;
  std::string text{};  // A string's own, or another scalar's JSON.
  std::vector<Literal> items{};
  std::string key{};  // Within an object.

  bool operator==(const Literal&) const = default;
};

// As a JSON string. The text is valid UTF-8.
std::string quote(std::string_view text);

// Compact.
std::string json_of(const Literal& value);

// A number, or a keyword of either language.
std::optional<Literal> scalar_of(std::string_view word);

// The value that is the whole text, if there is one. `depth` is the levels around it.
std::optional<Literal> parse_literal(std::string_view text, int depth);

// Gives each part of the value the type that its schema asks for, where the part spells one: "20"
// for an integer, or 20 for a string. Returns how many parts were of another type, undeclared or
// missing.
int fit_to_schema(Literal& value, const Schema& schema, int depth = 0);

// Reads either language, or a mixture: strings may hold raw line breaks, keys need no quotes, and
// lists may end with a comma. Blanks before each thing are skipped. Throws an Error at anything
// else, and at a key that has two values.
class LiteralReader {
 public:
  // A `raw_quote` stands on both sides of a string that has no escapes.
  explicit LiteralReader(std::string_view text, std::string_view raw_quote = {})
      : rest_(text), raw_quote_(raw_quote) {}

  // The next byte, which stays unread, or 0 at the end.
  char peek();
  bool take(char byte);
  [[nodiscard]] std::string_view rest() const { return rest_; }

  // The text before the next of these bytes, which stays unread.
  std::string word_before(std::string_view bytes);

  Literal value(int depth);

  // An object whose opening bracket has been taken. Either `:` or `=` follows a key.
  Literal members_until(char close, int depth);

 private:
  void expect(char byte);
  bool is_at_string();
  std::string string();
  std::string escaped_character();
  std::optional<char32_t> hex_escape(std::string_view name, std::size_t digits);

  std::string_view rest_;
  std::string_view raw_quote_;
};

}  // namespace moerun::reply
