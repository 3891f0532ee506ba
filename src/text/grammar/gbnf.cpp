#include "text/grammar/gbnf.h"

#include <algorithm>
#include <cctype>

#include "text/take_prefix.h"

namespace moerun::grammar {
namespace {

// U+0001 marks the tokens of tags.
constexpr std::string_view kAnyCharacter = R"([^\x01])";

std::string_view take(std::string_view& rest, std::size_t bytes) {
  const std::string_view taken = rest.substr(0, bytes);
  rest.remove_prefix(taken.size());
  return taken;
}

bool is_of_name(unsigned char byte) {
  return std::isalnum(byte) != 0 || byte == '-' || byte == '_';
}

// A string or a class, from its opening to `closer`.
std::string take_characters(std::string_view& rest, char closer) {
  std::string text(take(rest, 1));
  while (!rest.empty() && rest.front() != closer) {
    if (take_prefix(rest, R"(\x)")) {
      text += R"(\u00)";  // It has two digits, and xgrammar would take all that follow.
    } else if (closer == '"' && (rest.starts_with(R"(\[)") || rest.starts_with(R"(\])"))) {
      text += take(rest, 2).back();
    } else {
      text += take(rest, rest.front() == '\\' ? 2 : 1);
    }
  }
  return text.append(take(rest, 1));
}

std::string take_token(std::string_view& rest) {
  if (rest.front() == '"' || rest.front() == '[') {
    return take_characters(rest, rest.front() == '"' ? '"' : ']');
  }
  if (take_prefix(rest, ".")) {
    return std::string(kAnyCharacter);
  }
  const auto length = std::ranges::find_if_not(rest, is_of_name) - rest.begin();
  const std::string token(take(rest, std::max<std::size_t>(length, 1)));
  return token == "true" || token == "false" ? token + "." : token;  // No other name has a dot.
}

}  // namespace

std::string ebnf_of_gbnf(std::string_view text) {
  std::string result;
  bool starts_way = false;
  while (!text.empty()) {
    if (text.front() == '#') {
      take(text, text.find_first_of("\r\n"));
    } else if (std::isspace(static_cast<unsigned char>(text.front())) != 0) {
      result += take(text, 1);
    } else {
      const std::string token = take_token(text);
      result += starts_way && (token == "|" || token == ")") ? R"("")" : "";
      result += token;
      starts_way = token == "|" || token == "(" || result.ends_with("::=");
    }
  }
  return starts_way ? result + R"("")" : result;
}

}  // namespace moerun::grammar
