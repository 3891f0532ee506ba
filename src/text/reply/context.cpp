#include "text/reply/context.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "text/reply/text_stream.h"

namespace moerun::reply {

Context::Context(Tokenizer tokenizer, const ReplyFormat& format)
    : tokenizer_(std::move(tokenizer)), format_(format), block_ends_(forms(syntax().block_end)) {
  for (const std::string_view start : syntax().block_starts) {
    for (std::string& form : forms(start)) {
      block_starts_.push_back(std::move(form));
    }
  }
}

bool Context::is_tag(TokenId token) const {
  const std::string_view text = tokenizer_.bytes_of(token);
  return text.starts_with('<') && tokenizer_.is_added(text) && tokenizer_.find(text) == token;
}

std::string Context::token_form(std::string_view tag) const {
  const std::optional<TokenId> token = tokenizer_.find(tag);
  return token && is_tag(*token) ? kTokenMark + std::string(tag) : std::string(tag);
}

std::vector<std::string> Context::forms(std::string_view tag) const {
  if (tag.empty()) {
    return {};
  }
  std::vector<std::string> all{token_form(tag)};
  if (all.front() != tag && tokenizer_.special_length(tag) != tag.size()) {
    all.emplace_back(tag);
  }
  return all;
}

std::optional<Schema> Context::schema_of(std::string_view tool) const {
  if (!format_.tools || !format_.tools->contains(tool)) {
    return std::nullopt;
  }
  return Schema(*format_.tools->find(tool));
}

}  // namespace moerun::reply
