#include "text/grammar/rules.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace moerun::grammar {
namespace {

constexpr std::size_t kBytesOfName = 12;
constexpr std::size_t kBytesOfCharacter = 24;  // Of a pattern, which xgrammar writes out.

std::string text_of(const Term& term) {
  return term.text.empty() ? R"("")" : term.text;
}

bool is_tag(const Tokenizer& tokenizer, TokenId token) {
  const std::string_view text = tokenizer.bytes_of(token);
  return tokenizer.is_special(token) ||
         (text.starts_with('<') && tokenizer.is_added(text) && tokenizer.find(text) == token);
}

}  // namespace

std::string bytes_in_grammar(const Tokenizer& tokenizer, TokenId token) {
  const std::string_view text = tokenizer.bytes_of(token);
  if (text.empty() || text.find(kTagSign) != std::string_view::npos) {
    return "";
  }
  return std::string(is_tag(tokenizer, token) ? kTagSign : "").append(text);
}

Term& Term::operator+=(const Term& next) {
  text.append(text.empty() || next.text.empty() ? "" : " ").append(next.text);
  rules.insert(rules.end(), next.rules.begin(), next.rules.end());
  return *this;
}

std::string ebnf_string(std::string_view text) {
  std::string result = "\"";
  for (const char byte : text) {
    if (byte == '"' || byte == '\\') {
      result += '\\';
    }
    const int code = static_cast<unsigned char>(byte);
    result += code < ' ' ? fmt::format("\\u{:04x}", code) : std::string(1, byte);
  }
  return result + '"';
}

Term literal(std::string_view text) {
  return {text.empty() ? "" : ebnf_string(text)};
}

Term repeated(const Term& one, int least, std::optional<int> most) {
  if (most == 0) {
    return {};
  }
  return {fmt::format("{}{{{},{}}}", one.text, least, most ? std::to_string(*most) : ""),
          one.rules};
}

Term Rules::add(std::string options) {
  const int index = static_cast<int>(rules_.size());
  rules_.push_back({std::move(options)});
  return {fmt::format("r{}", index), {index}};
}

void Rules::add_way(const Term& rule, Term way) {
  bytes_ += way.text.size() + kBytesOfName;
  if (bytes_ > kMaxGrammarBytes) {
    throw TooLarge(fmt::format("the grammar has more than {} bytes", kMaxGrammarBytes));
  }
  const int index = rule.rules.front();
  std::vector<Term>& ways = rules_[index].ways;
  for (const int needed : way.rules) {
    if (!rules_[needed].can_match) {
      rules_[needed].users.emplace_back(index, static_cast<int>(ways.size()));
    }
  }
  if (can_match(ways.emplace_back(std::move(way)))) {
    settle(index);
  }
}

// The rule can match, and so perhaps can those that waited for it.
void Rules::settle(int rule) {
  std::vector<int> settled{rule};
  while (!settled.empty()) {
    Rule& next = rules_[settled.back()];
    settled.pop_back();
    next.can_match = true;
    for (const auto& [user, way] : std::exchange(next.users, {})) {
      if (can_match(rules_[user].ways[way])) {
        settled.push_back(user);
      }
    }
  }
}

Term Rules::any_of(std::vector<Term> ways) {
  Term rule = add();
  for (Term& way : ways) {
    add_way(rule, std::move(way));
  }
  return rule;
}

Term Rules::shared(const Term& body) {
  const auto [place, is_new] = shared_.try_emplace(body.text);
  if (is_new) {
    place->second = any_of({body});
  }
  return place->second;
}

Term Rules::regex(std::string_view expression, std::int64_t size) {
  const Term body{fmt::format("Regex({})", ebnf_string(expression))};
  bytes_ += shared_.contains(body.text) ? 0 : size * kBytesOfCharacter;
  return shared(body);
}

Term Rules::text_without(const std::vector<std::string>& strings) {
  std::string list;
  for (const std::string& string : strings) {
    list += string.empty() ? "" : ebnf_string(string) + ",";
  }
  return shared({fmt::format("TagDispatch(excludes=({}))", list)});
}

std::string Rules::bytes_of(std::string_view tag) const {
  const std::optional<TokenId> token = tag.empty() ? std::nullopt : tokenizer_.find(tag);
  return token && is_tag(tokenizer_, *token) ? bytes_in_grammar(tokenizer_, *token)
                                             : std::string(tag);
}

bool Rules::can_match(const Term& term) const {
  return std::ranges::all_of(term.rules, [this](int rule) { return rules_[rule].can_match; });
}

std::string Rules::text(const Term& root) const {
  std::string all = fmt::format("root ::= {}\n", text_of(root));
  for (std::size_t index = 0; index < rules_.size(); ++index) {
    std::string ways;
    for (const Term& way : rules_[index].ways) {
      if (can_match(way)) {
        ways.append(ways.empty() ? "" : " | ").append(text_of(way));
      }
    }
    if (!ways.empty()) {
      all += fmt::format("r{}{} ::= {}\n", index, rules_[index].options, ways);
    }
  }
  return all;
}

}  // namespace moerun::grammar
