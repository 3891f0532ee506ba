// Every markup but Harmony: perhaps reasoning in <think> tags, and then content among calls.
#include <algorithm>
#include <utility>

#include "text/reply/calls.h"
#include "text/reply/output.h"

namespace moerun::reply {
namespace {

constexpr std::string_view kThinkStart = "<think>";
constexpr std::string_view kThinkEnd = "</think>";

struct CallTags {
  std::vector<std::string> starts;
  std::string_view end;  // Optional after a call that is whole without it.
};

CallTags call_tags(const ReplyFormat& format) {
  CallTags tags;
  switch (format.tools ? format.markup : Markup::none) {
    case Markup::json_list:
      tags.starts.emplace_back("<|tool_call|>");
      [[fallthrough]];  // Granite 3.1 also spells it so.
    case Markup::function_tags:
    case Markup::tagged:
      tags.starts.emplace_back("<tool_call>");
      tags.end = "</tool_call>";
      break;
    case Markup::tagged_python:
      tags.starts.emplace_back("<|tool_call_start|>");
      tags.end = "<|tool_call_end|>";
      break;
    case Markup::bare:
      tags.starts = {"<|python_start|>", "<|python_tag|>"};
      for (const std::string& name : tool_names(*format.tools)) {
        tags.starts.push_back('[' + name + '(');
      }
      tags.end = "<|python_end|>";
      break;
    default:
      break;
  }
  return tags;
}

// Follows brackets and quotes, to find where a literal ends even if its strings hold tags.
class LiteralEnd {
 public:
  // Whether the literal is over with this byte, be it whole or broken by a tag.
  bool is_at(char byte) {
    const bool ends_empty_string = std::exchange(empty_quote_, '\0') == byte && byte != '\0';
    if (quote_ != '\0') {
      read_in_string(byte);
    } else if (byte == '"' || byte == '\'') {
      quote_ = byte;
      quotes_to_close_ = ends_empty_string ? 3 : 1;
      quotes_seen_ = 0;
      is_empty_ = !ends_empty_string;
    } else if (byte == '{' || byte == '[') {
      ++depth_;
    } else {
      return byte == '<' || ((byte == '}' || byte == ']') && --depth_ == 0);
    }
    return false;
  }

 private:
  void read_in_string(char byte) {
    const bool was_empty = std::exchange(is_empty_, false);
    const bool was_escaped = std::exchange(is_escaped_, !is_escaped_ && byte == '\\');
    quotes_seen_ = byte == quote_ && !was_escaped ? quotes_seen_ + 1 : 0;
    if (quotes_seen_ == quotes_to_close_) {
      empty_quote_ = was_empty ? quote_ : '\0';
      quote_ = '\0';
    }
  }

  std::size_t depth_ = 0;
  char quote_ = '\0';        // Of the string that is open.
  char empty_quote_ = '\0';  // Of an empty string just before, which a third quote makes triple.
  int quotes_to_close_ = 0;
  int quotes_seen_ = 0;
  bool is_empty_ = false;
  bool is_escaped_ = false;
};

class TaggedReader final : public Reader {
 public:
  TaggedReader(const ReplyFormat& format, Output& output)
      : format_(format), output_(output), tags_(call_tags(format)), call_starts_(tags_.starts) {
    if (format.is_thinking) {
      enter_after_tag(State::reasoning);
    } else if (format.may_think) {
      state_ = State::before_reasoning;
    }
    follows_tag_ = follows_tag_ && !format.continues;
  }

  void read(char byte) override {
    switch (state_) {
      case State::before_reasoning:
        return read_optional_tag(byte, kThinkStart, State::reasoning);
      case State::reasoning:
        return read_reasoning(byte);
      case State::content:
        return read_content(byte);
      case State::call:
        return read_call(byte);
      case State::after_call:
        return read_optional_tag(byte, tags_.end, State::content);
    }
  }

  void finish() override {
    if (state_ == State::reasoning) {
      finish_reasoning();
    }
    if (state_ == State::before_reasoning) {
      pass_to_content();
    }
    if (state_ == State::call) {
      end_call();
    }
    if (state_ == State::content) {
      write(Kind::content, call_starts_.release());
      output_.write(Kind::content, std::exchange(line_breaks_, ""));
    }
  }

 private:
  enum class State : std::uint8_t { before_reasoning, reasoning, content, call, after_call };

  void read_all(std::string_view text) {
    for (const char byte : text) {
      read(byte);
    }
  }

  // Line breaks wait for more text, because those next to a tag do not show.
  void write(Kind kind, std::string_view text) {
    for (const char byte : text) {
      if (byte == '\n' && follows_tag_) {
        continue;
      }
      line_breaks_ += byte;
      if (byte != '\n' || (kind == Kind::content && tags_.starts.empty())) {
        output_.write(kind, std::exchange(line_breaks_, ""));
      }
      follows_tag_ = false;
      has_content_ = has_content_ || (kind == Kind::content && !is_blank(byte));
    }
  }

  void enter_after_tag(State state) {
    state_ = state;
    follows_tag_ = true;
    line_breaks_.clear();
    blanks_.clear();
    held_.clear();
  }

  // Reads blanks and then the tag, or else finds that they were content.
  void read_optional_tag(char byte, std::string_view tag, State next) {
    if (held_.empty() && is_blank(byte)) {
      blanks_ += byte;
      return;
    }
    held_ += byte;
    if (held_ == tag) {
      enter_after_tag(next);
    } else if (!tag.starts_with(held_)) {
      pass_to_content();
    }
  }

  void pass_to_content() {
    state_ = State::content;
    const std::string blanks = std::exchange(blanks_, "");
    read_all(blanks + std::exchange(held_, ""));
  }

  // Qwen3.5 at times makes its calls without closing the reasoning, but a model may also draft one
  // there. So from a call's tag on, the text is held until it shows which it is.
  void read_reasoning(char byte) {
    std::string passed;
    const bool ends = think_end_.add(byte, passed).has_value();
    for (const char text_byte : passed) {
      std::string text;
      if (!held_.empty()) {
        held_ += text_byte;
      } else if (const auto tag = call_starts_.add(text_byte, text)) {
        held_ = *tag;
      }
      write(Kind::reasoning, text);
    }
    if (ends) {
      write(Kind::reasoning, held_ + call_starts_.release());
      enter_after_tag(State::content);
    }
  }

  void finish_reasoning() {
    const std::string rest = held_ + call_starts_.release() + think_end_.release();
    if (!held_.empty() && trim_end(rest).ends_with(tags_.end)) {
      enter_after_tag(State::content);
      read_all(rest);
    } else {
      write(Kind::reasoning, rest);
    }
  }

  void read_content(char byte) {
    const bool may_be_bare = format_.markup == Markup::bare && format_.tools && !has_content_;
    if (may_be_bare && (byte == '{' || byte == '[')) {
      write(Kind::content, call_starts_.release());
      return start_call({&byte, 1});
    }
    std::string text;
    const std::optional<std::string_view> start = call_starts_.add(byte, text);
    write(Kind::content, text);
    if (start) {
      start_call(*start);
    }
  }

  // `start` is a tag, or the first bytes of a bare call.
  void start_call(std::string_view start) {
    state_ = State::call;
    literal_end_ = {};
    call_tag_ = start.starts_with('<') ? start : "";
    read_all(start.substr(call_tag_.size()));
  }

  void read_call(char byte) {
    if (held_.empty() && is_blank(byte)) {
      blanks_ += byte;
      return;
    }
    held_ += byte;
    if (held_.front() == '{' || held_.front() == '[') {
      if (literal_end_.is_at(byte)) {
        end_call();
      }
      return;
    }
    const bool is_function = kFunctionStart.starts_with(held_) || held_.starts_with(kFunctionStart);
    if (!is_function || (held_.ends_with(tags_.end) && call_text().ends_with(kFunctionEnd))) {
      end_call();
    }
  }

  // Without the closing tag.
  [[nodiscard]] std::string_view call_text() const {
    const std::string_view text = trim_end(held_);
    return text.ends_with(tags_.end) ? trim_end(text.substr(0, text.size() - tags_.end.size()))
                                     : text;
  }

  void end_call() {
    std::vector<ReplyEvent> calls = parse_calls(call_text(), *format_.tools);
    if (calls.empty() || (call_tag_.empty() && !are_offered(calls))) {
      return give_up_call();
    }
    for (ReplyEvent& call : calls) {
      output_.call(std::move(call));
    }
    enter_after_tag(State::after_call);
  }

  // With no tag before it, only its name tells a call from other JSON or code.
  [[nodiscard]] bool are_offered(const std::vector<ReplyEvent>& calls) const {
    return std::ranges::all_of(calls, [&](const ReplyEvent& call) {
      return std::ranges::count(tags_.starts, '[' + call.name + '(') > 0;
    });
  }

  // The text is content. Its end is read again, since a tag may have begun there.
  void give_up_call() {
    const std::string text = std::exchange(held_, "");
    const bool is_short = text.size() <= kFunctionStart.size() && text.starts_with('<');
    const std::size_t again = is_short ? text.size() : text.ends_with('<') ? 1 : 0;
    state_ = State::content;
    write(Kind::content, std::string(call_tag_) + std::exchange(blanks_, ""));
    write(Kind::content, std::string_view(text).substr(0, text.size() - again));
    read_all(std::string_view(text).substr(text.size() - again));
  }

  ReplyFormat format_;
  Output& output_;
  CallTags tags_;
  TagFinder call_starts_;
  TagFinder think_end_{{std::string(kThinkEnd)}};
  State state_ = State::content;
  std::string blanks_;  // Before `held_`.
  std::string held_;    // A call so far, or what may become the tag that the state waits for.
  std::string_view call_tag_;
  LiteralEnd literal_end_;
  std::string line_breaks_;
  bool follows_tag_ = false;
  bool has_content_ = false;
};

}  // namespace

std::unique_ptr<Reader> make_tagged_reader(const ReplyFormat& format, Output& output) {
  return std::make_unique<TaggedReader>(format, output);
}

}  // namespace moerun::reply
