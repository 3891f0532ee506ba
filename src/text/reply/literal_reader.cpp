#include "text/reply/literal_reader.h"

#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/files.h"
#include "base/parse_number.h"
#include "text/reply/text_stream.h"
#include "text/take_prefix.h"
#include "text/utf8.h"

namespace moerun::reply {
namespace {

// Well within what parse_json takes, since a client sends the call back inside a request.
constexpr int kMaxDepth = 100;

std::string scalar(std::string_view word) {
  for (const auto& [python, json] :
       {std::pair("True", "true"), {"False", "false"}, {"None", "null"}}) {
    if (word == python || word == json) {
      return json;
    }
  }
  // The library alone would pass a number after a byte order mark, or before a NUL.
  if (word.find_first_not_of("0123456789+-.eE") == word.npos && Json::accept(word)) {
    return std::string(word);
  }
  // Python's .5 and 1., but not 007, which is text.
  const std::optional<double> number = parse_number<double>(word);
  if (!number || !std::isfinite(*number) || word.find('.') == word.npos) {
    fail("not a literal");
  }
  return Json(*number).dump();
}

}  // namespace

std::string quote(std::string_view text) {
  return Json(text).dump();
}

char LiteralReader::peek() {
  rest_ = trim_start(rest_);
  return rest_.empty() ? '\0' : rest_.front();
}

bool LiteralReader::take(char byte) {
  return peek() == byte && take_prefix(rest_, {&byte, 1});
}

void LiteralReader::expect(char byte) {
  if (!take(byte)) {
    fail("expected {}", byte);
  }
}

void LiteralReader::expect_end() {
  if (!trim_start(rest_).empty()) {
    fail("expected the end");
  }
}

std::string_view LiteralReader::word() {
  peek();
  const std::string_view word = rest_.substr(0, rest_.find_first_of(" \t\r\n()[]{},:=\"'<>"));
  if (word.empty()) {
    fail("expected a word");
  }
  rest_.remove_prefix(word.size());
  return word;
}

std::string LiteralReader::string() {
  const char mark = peek();
  if (mark != '"' && mark != '\'') {
    fail("expected a string");
  }
  const std::string quotes(rest_.starts_with(std::string(3, mark)) ? 3 : 1, mark);
  rest_.remove_prefix(quotes.size());
  std::string text;
  while (!take_prefix(rest_, quotes)) {
    if (rest_.empty()) {
      fail("the string does not end");
    }
    if (take_prefix(rest_, "\\")) {
      text += escaped_character();
    } else {
      text += pop_front(rest_);
    }
  }
  return text;
}

// Follows a backslash. As in Python, an unknown escape keeps it.
std::string LiteralReader::escaped_character() {
  constexpr std::string_view kNames = "\"'\\/bfnrt";
  constexpr std::string_view kMeanings = "\"'\\/\b\f\n\r\t";
  if (const std::size_t index = rest_.empty() ? kNames.npos : kNames.find(rest_.front());
      index != kNames.npos) {
    rest_.remove_prefix(1);
    return {kMeanings[index]};
  }
  for (const auto& [name, digits] : {std::pair("x", 2), {"u", 4}, {"U", 8}}) {
    if (take_prefix(rest_, name)) {
      char32_t code = hex_digits(digits);
      if (code >> 10 == 0xD800 >> 10 && rest_.starts_with("\\u")) {
        LiteralReader ahead(rest_.substr(2));
        if (const char32_t low = ahead.hex_digits(4); low >> 10 == 0xDC00 >> 10) {
          code = 0x10000 + ((code & 0x3FF) << 10) + (low & 0x3FF);
          rest_ = ahead.rest_;
        }
      }
      const bool is_character = code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
      return utf8_of(is_character ? code : kReplacementCharacter);
    }
  }
  return "\\";
}

char32_t LiteralReader::hex_digits(std::size_t count) {
  const std::string_view digits = rest_.substr(0, count);
  std::uint32_t code = 0;
  const char* end = std::from_chars(digits.begin(), digits.end(), code, 16).ptr;
  if (static_cast<std::size_t>(end - digits.begin()) != count) {
    fail("expected {} hexadecimal digits", count);
  }
  rest_.remove_prefix(count);
  return code;
}

std::string LiteralReader::value() {
  std::string json;
  append_value(json, 0);
  return json;
}

void LiteralReader::append_value(std::string& json, int depth) {
  if (depth > kMaxDepth) {
    fail("the value nests too deep");
  }
  const auto append_items = [&](char open, char close, bool has_keys) {
    json += open;
    const std::size_t start = json.size();
    items_until(close, [&] {
      json += json.size() == start ? "" : ",";
      if (has_keys) {
        json += quote(string()) + ':';
        expect(':');
      }
      append_value(json, depth + 1);
    });
    json += has_keys ? '}' : ']';
  };
  if (take('{')) {
    append_items('{', '}', true);
  } else if (take('[')) {
    append_items('[', ']', false);
  } else if (take('(')) {
    append_items('[', ')', false);
  } else if (peek() == '"' || peek() == '\'') {
    json += quote(string());
  } else {
    json += scalar(word());
  }
}

}  // namespace moerun::reply
