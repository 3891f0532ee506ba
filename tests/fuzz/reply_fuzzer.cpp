// The input's first byte picks a format, and the rest is a reply. No reply may make the parser
// throw, or give an event that a client cannot read.
#include <cassert>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <span>

#include "text/reply_parser.h"
#include "text/utf8.h"

namespace moerun {
namespace {

constexpr std::string_view kTools = R"({"g": null, "f": {"properties": {
    "a": {"type": "string"}, "b": {"anyOf": [{"type": ["integer"]}, {"enum": ["1", null]}]}}}})";

// The digits 0 to 5 pick each markup, with tools. Other bits add thinking, or take the tools away.
ReplyFormat format_of(std::uint8_t choice) {
  static const auto tools = std::make_shared<const Json>(parse_json(kTools, "the tools"));
  return {.markup = static_cast<Markup>(std::min(choice & 7, static_cast<int>(Markup::harmony))),
          .may_think = (choice & 0x20) != 0,
          .is_thinking = (choice & 0x40) != 0,
          .tools = (choice & 0x80) != 0 ? nullptr : tools};
}

void check(const std::vector<ReplyEvent>& events) {
  for (const ReplyEvent& event : events) {
    assert(!event.text.empty());
    require_utf8(event.text);
    if (event.kind == ReplyEvent::Kind::tool_call) {
      assert(!event.name.empty());
      require_utf8(event.name);
      assert(parse_json(event.text, "the arguments").is_object());
    }
  }
}

}  // namespace
}  // namespace moerun

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace moerun;
  if (size == 0) {
    return 0;
  }
  static const Tokenizer bytes = Tokenizer::of_bytes();
  ReplyParser parser(bytes, format_of(data[0]), {"é1", "\n\nEND"});
  for (const std::uint8_t byte : std::span(data, size).subspan(1)) {
    check(parser.add(byte));
  }
  check(parser.finish());
  return 0;
}
