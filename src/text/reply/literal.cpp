#include "text/reply/literal.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/parse_number.h"
#include "text/reply/text_stream.h"
#include "text/take_prefix.h"
#include "text/utf8.h"

namespace moerun::reply {
namespace {

void append_json(const Literal& value, std::string& json) {
  if (value.type != Type::array && value.type != Type::object) {
    json += value.type == Type::string ? quote(value.text) : value.text;
    return;
  }
  json += value.type == Type::array ? '[' : '{';
  for (const Literal& item : value.items) {
    json += &item == value.items.data() ? "" : ",";
    json += value.type == Type::array ? "" : quote(item.key) + ':';
    append_json(item, json);
  }
  json += value.type == Type::array ? ']' : '}';
}

// The same value in a type that the schema takes, if it has one.
std::optional<Literal> retyped(const Literal& value, const Schema& schema, int depth) {
  if (value.type == Type::string) {
    std::optional<Literal> spelled = parse_literal(value.text, depth);
    return spelled && schema.takes(spelled->type) ? std::move(spelled) : std::nullopt;
  }
  if (value.type == Type::null || !schema.takes(Type::string)) {
    return std::nullopt;
  }
  return Literal{Type::string, json_of(value)};
}

}  // namespace

std::string quote(std::string_view text) {
  return Json(text).dump();
}

std::string json_of(const Literal& value) {
  std::string json;
  append_json(value, json);
  return json;
}

std::optional<Literal> scalar_of(std::string_view word) {
  for (const auto& [python, json] :
       {std::pair("True", "true"), {"False", "false"}, {"None", "null"}}) {
    if (word == python || word == json) {
      return Literal{json[0] == 'n' ? Type::null : Type::boolean, json};
    }
  }
  const std::optional<double> number = parse_number<double>(word);
  if (!number || !std::isfinite(*number)) {
    return std::nullopt;
  }
  const Type type = std::trunc(*number) == *number ? Type::integer : Type::number;
  if (Json::accept(word)) {
    return Literal{type, std::string(word)};
  }
  // Python's .5 and 1., but not 007, which is text.
  return word.find('.') == word.npos ? std::nullopt
                                     : std::optional(Literal{type, Json(*number).dump()});
}

std::optional<Literal> parse_literal(std::string_view text, int depth) {
  text = trim_start(trim_end(text));
  if (text.empty() || std::string_view("{[(\"'").find(text.front()) == text.npos) {
    return scalar_of(text);
  }
  try {
    LiteralReader reader(text);
    Literal value = reader.value(depth);
    return reader.rest().empty() ? std::optional(std::move(value)) : std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

int fit_to_schema(Literal& value, const Schema& schema, int depth) {
  int misfits = 0;
  if (depth > 0 && !schema.takes(value.type)) {
    ++misfits;
    if (std::optional<Literal> other = retyped(value, schema, depth)) {
      other->key = std::move(value.key);
      value = std::move(*other);
    }
  }
  if (value.type == Type::array) {
    const Schema item_schema = schema.item();
    for (Literal& item : value.items) {
      misfits += fit_to_schema(item, item_schema, depth + 1);
    }
  } else if (value.type == Type::object) {
    const bool lists_all = schema.lists_all_keys();
    for (Literal& item : value.items) {
      misfits += lists_all && !schema.declares(item.key) ? 1 : 0;
      misfits += fit_to_schema(item, schema.member(item.key), depth + 1);
    }
    for (const std::string_view key : schema.required_keys()) {
      misfits += std::ranges::count(value.items, key, &Literal::key) == 0 ? 1 : 0;
    }
  }
  return misfits;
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

std::string LiteralReader::word_before(std::string_view bytes) {
  peek();
  const std::string_view word = trim_end(rest_.substr(0, rest_.find_first_of(bytes)));
  if (word.empty()) {
    fail("expected a word");
  }
  rest_.remove_prefix(word.size());
  return unmarked(word);
}

bool LiteralReader::is_at_string() {
  return peek() == '"' || peek() == '\'' || (!raw_quote_.empty() && rest_.starts_with(raw_quote_));
}

std::string LiteralReader::string() {
  const bool is_raw = !raw_quote_.empty() && rest_.starts_with(raw_quote_);
  const std::string triple(3, rest_.front());
  const std::string_view quotes =
      is_raw ? raw_quote_ : rest_.substr(0, rest_.starts_with(triple) ? 3 : 1);
  rest_.remove_prefix(quotes.size());
  std::string text;
  while (!take_prefix(rest_, quotes)) {
    if (rest_.empty()) {
      fail("the string does not end");
    }
    if (!is_raw && take_prefix(rest_, "\\")) {
      text += escaped_character();
    } else {
      text += pop_front(rest_);
    }
  }
  return unmarked(text);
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
    if (const std::optional<char32_t> first = hex_escape(name, digits)) {
      char32_t code = *first;
      LiteralReader ahead = *this;
      if (const char32_t low = ahead.hex_escape("\\u", 4).value_or(0);
          code >> 10 == 0xD800 >> 10 && low >> 10 == 0xDC00 >> 10) {
        code = 0x10000 + ((code & 0x3FF) << 10) + (low & 0x3FF);
        rest_ = ahead.rest_;
      }
      const bool is_character = code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
      return utf8_of(is_character ? code : kReplacementCharacter);
    }
  }
  return "\\";
}

std::optional<char32_t> LiteralReader::hex_escape(std::string_view name, std::size_t digits) {
  if (!rest_.starts_with(name) || rest_.size() < name.size() + digits) {
    return std::nullopt;
  }
  const std::string_view number = rest_.substr(name.size(), digits);
  std::uint32_t code = 0;
  if (std::from_chars(number.begin(), number.end(), code, 16).ptr != number.end()) {
    return std::nullopt;
  }
  rest_.remove_prefix(name.size() + digits);
  return code;
}

Literal LiteralReader::value(int depth) {
  if (depth > kMaxDepth) {
    fail("the value nests too deep");
  }
  if (is_at_string()) {
    return {Type::string, string()};
  }
  if (take('{')) {
    return members_until('}', depth);
  }
  if (const char close = take('[') ? ']' : take('(') ? ')' : '\0'; close != '\0') {
    Literal list{Type::array};
    while (!take(close)) {
      list.items.push_back(value(depth + 1));
      if (peek() != close) {
        expect(',');
      }
    }
    return list;
  }
  std::optional<Literal> scalar = scalar_of(word_before(",)]}"));
  if (!scalar) {
    fail("not a literal");
  }
  return std::move(*scalar);
}

Literal LiteralReader::members_until(char close, int depth) {
  Literal object{Type::object};
  std::map<std::string, std::size_t> places;
  while (!take(close)) {
    std::string key = is_at_string() ? string() : word_before(":=,()[]{}");
    if (!take('=')) {
      expect(':');
    }
    Literal member = value(depth + 1);
    member.key = std::move(key);
    if (const auto [place, is_new] = places.try_emplace(member.key, object.items.size()); is_new) {
      object.items.push_back(std::move(member));
    } else if (object.items[place->second] != member) {
      fail("a key has two values");
    }
    if (peek() != close) {
      expect(',');
    }
  }
  return object;
}

}  // namespace moerun::reply
