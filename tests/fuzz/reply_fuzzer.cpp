// The input's first two bytes pick a format, and the rest is a reply. No reply may make the parser
// throw, give an event that a client cannot read, or call a tool that was not offered.
#include <cassert>
#include <cstdint>
#include <nlohmann/json.hpp>

#include "text/reply_parser.h"
#include "text/scratch_tokenizer.h"
#include "text/utf8.h"

namespace moerun {
namespace {

constexpr std::string_view kTools = R"({"g": null, "f": {"properties": {
    "a": {"type": "string"}, "b": {"anyOf": [{"type": ["integer"]}, {"enum": ["1", null]}]},
    "c": {"$ref": "#/$defs/c"}, "d": {"type": "string"}}, "required": ["a"],
    "$defs": {"c": {"type": "array", "items": {"$ref": "#"}}}}})";

// The first byte's digit picks a markup. The second is '0' for tools and no more, and its other
// bits change that.
enum Option : std::uint8_t {
  kThinking = 1,
  kContinued = 2,
  kTagsAreTokens = 4,
  kCut = 8,
  kNoTools = 0x80
};

ReplyFormat format_of(std::uint8_t markup, std::uint8_t options) {
  static const auto tools = std::make_shared<const Json>(parse_json(kTools, "the tools"));
  return {.markup = static_cast<Markup>((markup & 15) % kMarkupCount),
          .may_think = true,
          .is_thinking = (options & kThinking) != 0,
          .continues = (options & kContinued) != 0,
          .tools = (options & kNoTools) != 0 ? nullptr : tools};
}

// Bytes, but for each tag that has a token. One with a NUL before it is spelled out.
std::vector<TokenId> tokens_of(const Tokenizer& tokenizer, std::string_view reply) {
  std::vector<TokenId> tokens;
  for (bool is_spelled = false; !reply.empty();) {
    const std::string_view tag = reply.substr(0, reply.substr(0, 32).find('>') + 1);
    const bool is_token = !is_spelled && tokenizer.is_added(tag);
    is_spelled = reply.front() == '\0';
    tokens.push_back(is_token ? tokenizer.find(tag).value_or(0)
                              : static_cast<std::uint8_t>(reply.front()));
    reply.remove_prefix(is_token ? tag.size() : 1);
  }
  return tokens;
}

void check(const std::vector<ReplyEvent>& events) {
  for (const ReplyEvent& event : events) {
    assert(!event.text.empty());
    require_utf8(event.text);
    if (event.kind == ReplyEvent::Kind::tool_call) {
      assert(event.name == "f" || event.name == "g");
      assert(parse_json(event.text, "the arguments").is_object());
    }
  }
}

}  // namespace
}  // namespace moerun

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace moerun;
  if (size < 2) {
    return 0;
  }
  static const Tokenizer bytes = Tokenizer::of_bytes();
  static const Tokenizer tags = scratch_tokenizer(
      {"<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|tool_call|>",
       "<|tool_call_start|>", "<|tool_call_end|>", "<|channel>", "<channel|>", "<|tool_call>",
       "<tool_call|>", "<|\"|>"},
      {}, {"<think>", "</think>", "<tool_call>", "</tool_call>", "<arg_key>", "</arg_value>"});
  const Tokenizer& tokenizer = (data[1] & kTagsAreTokens) != 0 ? tags : bytes;
  ReplyParser parser(tokenizer, format_of(data[0], data[1]), {"é1", "\n\nEND"});
  for (const TokenId token : tokens_of(tokenizer, std::string(data + 2, data + size))) {
    check(parser.add(token));
  }
  check(parser.finish((data[1] & kCut) != 0 ? ReplyEnd::cut : ReplyEnd::natural));
  return 0;
}
