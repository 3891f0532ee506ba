// Feeding replies to a parser, and writing down what it gives.
#pragma once

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "text/reply_parser.h"
#include "text/scratch_tokenizer.h"
#include "text/utf8.h"

namespace moerun {

using Kind = ReplyEvent::Kind;
using Strings = std::vector<std::string>;

inline constexpr const char* kReplyTools = R"({"g": null, "f": {"properties": {
    "text": {"type": "string"}, "count": {"type": "integer"}, "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "list": {"type": ["array"]},
    "choice": {"enum": ["1", "2"]}}},
    "read": {"properties": {"path": {"type": "string"}, "lines": {"type": "integer"}}},
    "write": {"properties": {"path": {"type": "string"}, "text": {"type": "string"}}},
    "run": {"properties": {"cmd": {"type": "string"}}},
    "plan": {"$defs": {"id": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"},
      "step": {"properties": {"id": {"$ref": "#/$defs/id"}, "days": {"type": "integer"}}}},
      "properties": {"id": {"$ref": "#/$defs/id"}, "loop": {"$ref": "#/$defs/loop"},
        "steps": {"anyOf": [{"items": {"$ref": "#/$defs/step"}}, {"type": "null"}]},
        "size": {"type": ["string", "integer"]}, "extra": {"type": "object"}}}})";

inline ReplyFormat format_of(Markup markup, bool has_tools = true) {
  ReplyFormat format;
  format.markup = markup;
  format.may_think = markup != Markup::none;
  format.tools = has_tools ? std::make_shared<Json>(parse_json(kReplyTools, "tools")) : nullptr;
  return format;
}

inline ReplyFormat thinking_format(Markup markup = Markup::function_tags) {
  ReplyFormat format = format_of(markup);
  format.is_thinking = true;
  return format;
}

// Writes events as «r:reasoning»«c:content»«name:arguments», joining the pieces of a text.
class Transcript {
 public:
  void add(const std::vector<ReplyEvent>& events) {
    for (const ReplyEvent& event : events) {
      EXPECT_FALSE(event.text.empty());
      require_utf8(event.text);
      if (event.kind == Kind::tool_call) {
        EXPECT_TRUE(parse_json(event.text, "the arguments").is_object());
        text_ += "«" + event.name + ":";
      } else if (last_ == event.kind) {
        text_.resize(text_.size() - std::string_view("»").size());
      } else {
        text_ += event.kind == Kind::content ? "«c:" : "«r:";
      }
      text_ += event.text + "»";
      last_ = event.kind;
    }
  }

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_;
  Kind last_ = Kind::tool_call;
};

inline const Tokenizer& byte_tokenizer() {
  static const Tokenizer tokenizer = Tokenizer::of_bytes();
  return tokenizer;
}

// Unless the reply has an `end`, what is held back does not show.
inline std::string parse(const Tokenizer& tokenizer, const ReplyFormat& format,
                         const std::vector<TokenId>& reply, const Strings& stops = {},
                         std::optional<ReplyEnd> end = ReplyEnd::natural) {
  ReplyParser parser(tokenizer, format, stops);
  Transcript transcript;
  for (const TokenId token : reply) {
    transcript.add(parser.add(token));
  }
  if (end) {
    transcript.add(parser.finish(*end));
  }
  return transcript.text();
}

// Feeds a byte at a time.
inline std::string parse(const ReplyFormat& format, std::string_view reply,
                         const Strings& stops = {},
                         std::optional<ReplyEnd> end = ReplyEnd::natural) {
  std::vector<TokenId> tokens;
  for (const unsigned char byte : reply) {
    tokens.push_back(byte);
  }
  return parse(byte_tokenizer(), format, tokens, stops, end);
}

inline std::string streamed(const ReplyFormat& format, std::string_view reply,
                            const Strings& stops = {}) {
  return parse(format, reply, stops, std::nullopt);
}

// The result is the same for single bytes and for two tokens that meet at any byte. Cut off at any
// byte, the reply still gives well-formed events.
inline void check(const ReplyFormat& format, const std::string& reply, const std::string& expected,
                  const Strings& stops = {}) {
  SCOPED_TRACE(reply);
  ASSERT_EQ(parse(format, reply, stops), expected);
  std::set<std::string> halves;
  for (std::size_t cut = 2; cut <= reply.size(); ++cut) {
    halves.insert({reply.substr(0, cut), reply.substr(reply.size() - cut)});
  }
  const Tokenizer tokenizer = scratch_tokenizer({}, {halves.begin(), halves.end()});
  const auto token = [&](const std::string& half) {
    return tokenizer.find(bpe::spell_bytes(half)).value();
  };
  for (std::size_t cut = 1; cut < reply.size(); ++cut) {
    const std::vector<TokenId> tokens{token(reply.substr(0, cut)), token(reply.substr(cut))};
    ASSERT_EQ(parse(tokenizer, format, tokens, stops), expected) << "cut at " << cut;
    parse(format, reply.substr(0, cut), stops, ReplyEnd::cut);
  }
}

inline void check_stays_text(const ReplyFormat& format, const std::string& reply) {
  check(format, reply, "«c:" + reply + "»");
}

}  // namespace moerun
