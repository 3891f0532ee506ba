// From the tokens of a reply to its reasoning, content and tool calls, as they come.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "text/markup.h"
#include "text/tokenizer.h"

namespace moerun {

// What to expect of one reply. As it stands, it is for a text that continues a raw prompt, all of
// which is content.
struct ReplyFormat {
  Markup markup = Markup::none;
  bool starts_text = false;  // So the space that SentencePiece puts before a text is dropped.
  bool may_think = false;    // The reply may open with reasoning.
  bool is_thinking = false;  // The prompt has opened it.
  bool continues = false;    // The prompt ends amid that reasoning, or else amid the content.
  // The schema of each tool's parameters, by the tool's name. If null, nothing is a call.
  std::shared_ptr<const Json> tools{};
  bool expects_reasoning = false;  // The template knows of it, and the prompt has not closed it.
  bool has_exact_calls = false;    // A grammar holds them to their markup, so nothing else is one.
};

struct ReplyEvent {
  enum class Kind : std::uint8_t { reasoning, content, tool_call };

  Kind kind = Kind::content;
  std::string text;    // Valid UTF-8, never empty. A call's is its arguments, as a JSON object.
  std::string name{};  // Of the tool.

  bool operator==(const ReplyEvent&) const = default;
};

enum class ReplyEnd : std::uint8_t {
  natural,  // The model wrote a stop token.
  cut,      // By a limit, or by the caller.
};

// The one object that a front end feeds a reply's tokens to. No reply makes it throw.
//
// - Text comes in pieces, with a part of a character, tag or stop string held back. Bytes that are
//   not UTF-8 become U+FFFD.
// - A call comes whole, in one event, because one that does not parse is content. If its values
// have
//   no quotes, it waits until no later text could be a part of them.
// - The kinds may come in any order, and more than once.
// - A tag that has a special token, or a token and bounds reasoning, counts only as that token. Any
//   other counts by its text, however that is split. Tags and the blank lines around them do not
//   show. Any other special token shows as its text, so a stop string can name it.
// - Stop strings are looked for in content alone.
class ReplyParser {
 public:
  // Empty stop strings are ignored.
  ReplyParser(Tokenizer tokenizer, const ReplyFormat& format, std::vector<std::string> stops);
  ReplyParser(ReplyParser&& other) noexcept;
  ReplyParser& operator=(ReplyParser&& other) noexcept;
  ~ReplyParser();

  // Takes every token but the stop token that ends the reply.
  std::vector<ReplyEvent> add(TokenId token);

  // What was held back. Call it once, however the reply ended: it may hold calls. Of a reply that
  // was cut, only whole calls count, and the rest is text.
  std::vector<ReplyEvent> finish(ReplyEnd end);

  // Whether the text has ended the reply, so that the request should be cancelled.
  [[nodiscard]] bool stopped() const;

  // The stop string that ended it, if one did.
  [[nodiscard]] std::optional<std::string> stop_string() const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace moerun
