#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/markup.h"
#include "text/reply/schema.h"
#include "text/reply_parser.h"

namespace moerun::reply {

// What the readers of one reply know: its markup, how the vocabulary writes that, and the tools.
class Context {
 public:
  Context(Tokenizer tokenizer, const ReplyFormat& format);

  // Whether readers get this token after a kTokenMark.
  [[nodiscard]] bool is_tag(TokenId token) const;

  // A tag as readers get it from its token or, if there is none, from its text.
  [[nodiscard]] std::string token_form(std::string_view tag) const;

  // That, and the tag's text unless the token is special. A model that means a special token's
  // text spells it, as prompts do, but one that copies any other tag may write either.
  [[nodiscard]] std::vector<std::string> forms(std::string_view tag) const;

  // Of the tool's parameters. Nothing if the tool was not offered.
  [[nodiscard]] std::optional<Schema> schema_of(std::string_view tool) const;

  [[nodiscard]] const Tokenizer& tokenizer() const { return tokenizer_; }
  [[nodiscard]] const ReplyFormat& format() const { return format_; }
  [[nodiscard]] const Syntax& syntax() const { return syntax_of(format_.markup); }

  // In all their forms.
  [[nodiscard]] const std::vector<std::string>& block_starts() const { return block_starts_; }
  [[nodiscard]] const std::vector<std::string>& block_ends() const { return block_ends_; }

 private:
  Tokenizer tokenizer_;
  ReplyFormat format_;
  std::vector<std::string> block_starts_;
  std::vector<std::string> block_ends_;
};

}  // namespace moerun::reply
