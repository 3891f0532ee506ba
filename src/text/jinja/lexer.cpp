#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>
#include <string>

#include "text/jinja/syntax.h"
#include "text/jinja/unicode.h"
#include "text/take_prefix.h"
#include "text/utf8.h"

namespace moerun::jinja {
namespace {

constexpr std::size_t kAbsent = std::string_view::npos;

bool is_digit(char c) {
  return c >= '0' && c <= '9';
}

bool is_name_character(char c) {
  return is_digit(c) || c == '_' || (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z');
}

// Every line ends in \n, except the last. An editor's byte order mark is no part of the prompt.
std::string normalize(std::string_view source) {
  take_prefix(source, "\xef\xbb\xbf");
  std::string text;
  while (!source.empty()) {
    if (take_prefix(source, "\r\n") || take_prefix(source, "\r")) {
      text += '\n';
    } else {
      text += pop_front(source);
    }
  }
  if (text.ends_with('\n')) {
    text.pop_back();
  }
  return text;
}

// Consumes a closing delimiter, if it is next, with the whitespace that it removes.
bool consume_close(std::string_view& text, std::string_view delimiter, bool trims_newline) {
  std::string_view rest = text;
  const bool strips = take_prefix(rest, "-");
  const bool keeps = !strips && trims_newline && take_prefix(rest, "+");
  if (!take_prefix(rest, delimiter)) {
    return false;
  }
  if (trims_newline && !keeps) {
    take_prefix(rest, "\n");
  }
  text = strips ? strip_left(rest) : rest;
  return true;
}

// Consumes a whole tag of one word, if it is next.
bool consume_tag(std::string_view& text, std::string_view word, bool trims_newline) {
  std::string_view rest = text;
  if (!take_prefix(rest, "{%-") && !take_prefix(rest, "{%+") && !take_prefix(rest, "{%")) {
    return false;
  }
  rest = strip_left(rest);
  if (!take_prefix(rest, word)) {
    return false;
  }
  rest = strip_left(rest);
  if (!consume_close(rest, "%}", trims_newline)) {
    return false;
  }
  text = rest;
  return true;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> run() {
    if (const std::size_t valid = valid_prefix(source_); valid < source_.size()) {
      rest_.remove_prefix(valid);
      reject("the template is not UTF-8");
    }
    while (!rest_.empty()) {
      read_text(find_tag());
      if (!rest_.empty()) {
        read_tag();
      }
    }
    emit(Token::Type::kEnd, "");
    return std::move(tokens_);
  }

 private:
  [[nodiscard]] std::size_t offset() const { return source_.size() - rest_.size(); }

  int line() {
    line_ += std::ranges::count(source_.substr(counted_, offset() - counted_), '\n');
    counted_ = offset();
    return line_;
  }

  [[noreturn]] void reject(const std::string& message) { throw LineError(line(), message); }

  void emit(Token::Type type, Value value) { tokens_.push_back({type, line(), std::move(value)}); }

  std::string_view take(std::size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  [[nodiscard]] char peek(std::size_t ahead) const {
    return ahead < rest_.size() ? rest_[ahead] : '\0';
  }

  [[nodiscard]] std::size_t find_tag() const {
    std::size_t at = rest_.find('{');
    while (at != kAbsent && std::string_view("{%#").find(peek(at + 1)) == kAbsent) {
      at = rest_.find('{', at + 1);
    }
    return at;
  }

  // Reads up to a tag, less the whitespace that the tag removes.
  void read_text(std::size_t size) {
    const bool starts_line = offset() == 0 || source_[offset() - 1] == '\n';
    std::string_view text = take(size);
    if (peek(2) == '-') {
      text = strip_right(text);
    } else if (!rest_.empty() && peek(1) != '{' && peek(2) != '+') {
      const std::size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && strip_left(text.substr(last_line)).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) {
      emit(Token::Type::kText, text);
    }
  }

  void read_tag() {
    if (consume_tag(rest_, "raw", false)) {
      read_raw();
      return;
    }
    const std::string_view open = take(2);
    take(peek(0) == '-' || peek(0) == '+' ? 1 : 0);
    if (open == "{#") {
      skip_comment();
      return;
    }
    emit(Token::Type::kSymbol, open);
    const int first_line = line();
    const std::string_view close = open == "{{" ? "}}" : "%}";
    open_braces_ = 0;
    while (true) {
      rest_ = strip_left(rest_);
      const int last_line = line();
      if (open_braces_ <= 0 && consume_close(rest_, close, open == "{%")) {
        tokens_.push_back({Token::Type::kSymbol, last_line, close});
        return;
      }
      if (rest_.empty()) {
        throw LineError(first_line, "'" + std::string(open) + "' is never closed");
      }
      read_token();
    }
  }

  void read_raw() {
    for (std::size_t at = rest_.find("{%"); at != kAbsent; at = rest_.find("{%", at + 1)) {
      if (std::string_view after = rest_.substr(at); consume_tag(after, "endraw", true)) {
        read_text(at);
        rest_ = after;
        return;
      }
    }
    reject("'raw' is never closed");
  }

  void skip_comment() {
    const std::size_t end = rest_.find("#}");
    if (end == kAbsent) {
      reject("a comment is never closed");
    }
    const bool has_sign = end > 0 && (peek(end - 1) == '-' || peek(end - 1) == '+');
    take(has_sign ? end - 1 : end);
    consume_close(rest_, "#}", true);
  }

  void read_token() {
    if (is_digit(peek(0))) {
      read_number();
    } else if (is_name_character(peek(0))) {
      emit(Token::Type::kName,
           take(std::ranges::find_if_not(rest_, is_name_character) - rest_.begin()));
    } else if (peek(0) == '"' || peek(0) == '\'') {
      read_string();
    } else {
      read_symbol();
    }
  }

  void read_symbol() {
    for (const std::string_view symbol : {"//", "**", "==", "!=", "<=", ">="}) {
      if (take_prefix(rest_, symbol)) {
        emit(Token::Type::kSymbol, symbol);
        return;
      }
    }
    const std::string symbol(pop_front(rest_));
    if (std::string_view("+-/*%~[](){}<>=.:|,").find(symbol) == kAbsent) {
      reject("unexpected character '" + symbol + "'");
    }
    open_braces_ += symbol == "{" ? 1 : symbol == "}" ? -1 : 0;
    emit(Token::Type::kSymbol, symbol);
  }

  // Digits, with single underscores between them.
  std::string read_digits() {
    std::string digits;
    while (is_digit(peek(0)) || (peek(0) == '_' && is_digit(peek(1)))) {
      take_prefix(rest_, "_");
      digits += take(1);
    }
    return digits;
  }

  void read_number() {
    const bool is_index = source_[offset() - 1] == '.';  // As in `rows.0.1`.
    std::string digits = read_digits();
    const std::size_t whole_size = digits.size();
    if (!is_index && peek(0) == '.' && is_digit(peek(1))) {
      digits += take(1);
      digits += read_digits();
    }
    const std::size_t exponent = peek(1) == '+' || peek(1) == '-' ? 2 : 1;
    if (!is_index && (peek(0) == 'e' || peek(0) == 'E') && is_digit(peek(exponent))) {
      digits += take(exponent);
      digits += read_digits();
    }
    const auto emit_as = [&](auto number) {
      if (std::from_chars(digits.data(), digits.data() + digits.size(), number).ec != std::errc()) {
        reject("the number " + digits + " is out of range");
      }
      emit(Token::Type::kNumber, number);
    };
    if (digits.size() == whole_size) {
      emit_as(std::uint64_t{0});
    } else {
      emit_as(0.0);
    }
  }

  void read_string() {
    const int first_line = line();
    const std::string_view quote = take(1);
    std::string text;
    while (!take_prefix(rest_, quote)) {
      if (rest_.size() < 2) {
        throw LineError(first_line, "a string is never closed");
      }
      if (take_prefix(rest_, "\\")) {
        text += read_escape();
      } else {
        text += take(1);
      }
    }
    tokens_.push_back({Token::Type::kString, first_line, text});
  }

  std::string read_code_point(std::size_t size, int base) {
    const std::string_view digits = take(size);
    std::uint32_t code_point = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), code_point, base);
    const bool is_surrogate = code_point >= 0xd800 && code_point < 0xe000;
    if (error != std::errc() || end != digits.end() || code_point > 0x10ffff || is_surrogate) {
      reject("a string has a bad escape");
    }
    return utf8_of(code_point);
  }

  // Python's escapes. An unknown one keeps its backslash.
  std::string read_escape() {
    static constexpr std::string_view kLetters = "\\'\"abfnrtv";
    static constexpr std::string_view kMeanings = "\\'\"\a\b\f\n\r\t\v";
    const std::size_t octal =
        std::min<std::size_t>(rest_.substr(0, 3).find_first_not_of("01234567"), 3);
    if (octal > 0) {
      return read_code_point(octal, 8);
    }
    const std::string_view letter = pop_front(rest_);
    if (const std::size_t index = kLetters.find(letter); index != kAbsent) {
      return {kMeanings[index]};
    }
    if (const std::size_t index = std::string_view("xuU").find(letter); index != kAbsent) {
      return read_code_point(std::size_t{2} << index, 16);
    }
    if (letter == "N") {
      reject("the escape \\N is not supported");
    }
    if (letter.size() > 1) {
      return python_escape(
          code_point_of(letter));  // Jinja escapes what is not ASCII before it unescapes.
    }
    return letter == "\n" ? "" : "\\" + std::string(letter);
  }

  std::string_view source_;
  std::string_view rest_;
  std::vector<Token> tokens_;
  std::size_t counted_ = 0;  // `line_` is the line at this offset.
  int line_ = 1;
  int open_braces_ = 0;  // Inside a dict, }} does not close the tag.
};

}  // namespace

std::vector<Token> split_tokens(std::string_view source) {
  return Lexer(normalize(source)).run();
}

}  // namespace moerun::jinja
