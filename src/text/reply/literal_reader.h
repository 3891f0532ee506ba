#pragma once

#include <string>
#include <string_view>

namespace moerun::reply {

// As a JSON string. The text is valid UTF-8.
std::string quote(std::string_view text);

// Reads JSON or Python literals, or a mixture, as models write them: strings may hold raw line
// breaks, and lists may end with a comma. Blanks before each thing are skipped. Throws an Error at
// anything else.
class LiteralReader {
 public:
  explicit LiteralReader(std::string_view text) : rest_(text) {}

  // The next byte, which stays unread, or 0 at the end.
  char peek();
  bool take(char byte);
  void expect(char byte);
  void expect_end();

  // Calls `read_item` for each of the items that commas separate, and takes `close`.
  template <class ReadItem>
  void items_until(char close, const ReadItem& read_item) {
    while (!take(close)) {
      read_item();
      if (peek() != close) {
        expect(',');
      }
    }
  }

  // A name, number or keyword.
  std::string_view word();

  // A string's text.
  std::string string();

  // Any literal, as compact JSON. It is written, not built, since adding a key to a Json takes time
  // in proportion to the keys before it.
  std::string value();

 private:
  void append_value(std::string& json, int depth);
  std::string escaped_character();
  char32_t hex_digits(std::size_t count);

  std::string_view rest_;
};

}  // namespace moerun::reply
