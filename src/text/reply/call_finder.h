#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "text/reply/block.h"
#include "text/reply/text_stream.h"

namespace moerun::reply {

// Splits a reply's content, or its reasoning, into text and calls.
class CallFinder final : private CallSink {
 public:
  // The context and the sink outlive this.
  CallFinder(const Context& context, CallSink& sink);

  void read(char byte);
  void finish(ReplyEnd end);

  // Whether any text can be a call.
  [[nodiscard]] bool is_active() const { return is_active_; }

 private:
  enum class State : std::uint8_t { text, opening, block, after_call };

  void add_text(std::string_view text) override;
  void add_calls(std::string_view source, std::vector<ReplyEvent> events) override;

  void read_all(std::string_view text);
  void read_text(char byte);
  void read_opening(char byte);
  void read_after_call(char byte);
  void start_block(std::string_view first_bytes);
  void end_block(const std::string& rest);
  void resume_text();
  void follow_quotes(char byte);

  const Context& context_;
  CallSink& sink_;
  bool is_active_;
  TagFinder starts_;
  State state_ = State::text;
  std::unique_ptr<BlockReader> block_;
  std::string held_;  // A block's start tags and blanks, or the blanks after a call.
  std::string tag_;   // What may become a tag after those.
  bool follows_call_ = false;
  bool has_text_ = false;
  char quote_ = '\0';     // Of the string that the text is in.
  char previous_ = '\n';  // The last byte of text but for spaces.
};

}  // namespace moerun::reply
