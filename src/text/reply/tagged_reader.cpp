// Every markup but Harmony: perhaps reasoning in its tags, and then content among calls.
#include <utility>

#include "text/reply/call_finder.h"
#include "text/reply/output.h"

namespace moerun::reply {
namespace {

class TaggedReader final : public Reader, private CallSink {
 public:
  TaggedReader(const Context& context, Output& output)
      : context_(context),
        output_(output),
        reasoning_start_(context.token_form(context.syntax().reasoning_start)),
        reasoning_end_({context.token_form(context.syntax().reasoning_end)}) {
    const ReplyFormat& format = context.format();
    state_ = format.is_thinking ? State::reasoning
             : format.may_think ? State::before_reasoning
                                : State::content;
    follows_tag_ = format.is_thinking && !format.continues;
    start_finder();
  }

  void read(char byte) override {
    switch (state_) {
      case State::before_reasoning:
        return read_before_reasoning(byte);
      case State::label:
        return read_label(byte);
      case State::reasoning:
        return read_reasoning(byte);
      case State::after_drafts:
        held_ += byte;
        return is_blank(byte) ? void() : start_content();
      case State::content:
        return finder_->read(byte);
    }
  }

  void finish(ReplyEnd end) override {
    if (state_ == State::before_reasoning) {
      replay_in(State::content);
    }
    if (state_ == State::reasoning) {
      for (const char byte : reasoning_end_.release()) {
        finder_->read(byte);
      }
    }
    if (state_ != State::after_drafts) {
      finder_->finish(end);
    }
    // Calls that are the last thing said were meant. After a cut, more might have followed.
    if (end == ReplyEnd::natural && !drafts_.empty() && !context_.format().has_exact_calls) {
      give(std::exchange(drafts_, {}));
    } else {
      give_up_drafts();
    }
    if (state_ == State::content) {
      output_.write(Kind::content, std::exchange(line_breaks_, ""));
    }
  }

 private:
  enum class State : std::uint8_t { before_reasoning, label, reasoning, after_drafts, content };

  void start_finder() {
    CallSink& sink = *this;
    finder_.emplace(context_, sink);
  }

  void replay_in(State state) {
    state_ = state;
    for (const char byte : std::exchange(held_, "")) {
      read(byte);
    }
  }

  void read_before_reasoning(char byte) {
    held_ += byte;
    blanks_ += blanks_ + 1 == held_.size() && is_blank(byte) ? 1 : 0;
    const std::string_view tag = std::string_view(held_).substr(blanks_);
    if (tag == reasoning_start_) {
      held_.clear();
      follows_tag_ = true;
      state_ = State::label;
    } else if (!reasoning_start_.starts_with(tag)) {
      replay_in(State::content);
    }
  }

  void read_label(char byte) {
    held_ += byte;
    const std::string_view label = trim_end(context_.syntax().reasoning_label);
    if (held_ == label) {
      held_.clear();
    } else if (label.starts_with(held_)) {
      return;
    }
    replay_in(State::reasoning);
  }

  void read_reasoning(char byte) {
    std::string passed;
    const bool ends = reasoning_end_.add(byte, passed).has_value();
    for (const char text_byte : passed) {
      finder_->read(text_byte);
    }
    if (ends) {
      finder_->finish(ReplyEnd::natural);
      state_ = State::after_drafts;
      if (drafts_.empty()) {
        start_content();
      }
    }
  }

  void start_content() {
    give_up_drafts();
    follows_tag_ = true;
    line_breaks_.clear();
    start_finder();
    replay_in(State::content);
  }

  void add_text(std::string_view text) override {
    if (state_ == State::content) {
      return write(Kind::content, text);
    }
    draft_text_ += text;
    if (drafts_.empty() || !trim_start(text).empty()) {
      give_up_drafts();
    }
  }

  // In the reasoning, calls are drafts until the reply ends with them.
  void add_calls(std::string_view source, std::vector<ReplyEvent> events) override {
    if (state_ == State::content) {
      return give(std::move(events));
    }
    draft_text_ += source;
    std::ranges::move(events, std::back_inserter(drafts_));
  }

  void give_up_drafts() {
    drafts_.clear();
    write(Kind::reasoning, std::exchange(draft_text_, ""));
  }

  void give(std::vector<ReplyEvent> events) {
    for (ReplyEvent& event : events) {
      output_.add(std::move(event));
    }
    follows_tag_ = true;
    line_breaks_.clear();
  }

  // Line breaks wait for more text, because those next to a tag do not show.
  void write(Kind kind, std::string_view text) {
    for (const char byte : text) {
      if (byte == '\n' && follows_tag_) {
        continue;
      }
      line_breaks_ += byte;
      if (byte != '\n' || (kind == Kind::content && !finder_->is_active())) {
        output_.write(kind, std::exchange(line_breaks_, ""));
      }
      follows_tag_ = false;
    }
  }

  const Context& context_;
  Output& output_;
  std::string reasoning_start_;
  TagFinder reasoning_end_;
  std::optional<CallFinder> finder_;  // Of the reasoning, and then a new one of the content.
  State state_;
  std::string held_;        // Until it shows which state it belongs to.
  std::size_t blanks_ = 0;  // That the reply starts with.
  std::vector<ReplyEvent> drafts_;
  std::string draft_text_;
  std::string line_breaks_;
  bool follows_tag_;
};

}  // namespace

std::unique_ptr<Reader> make_tagged_reader(const Context& context, Output& output) {
  return std::make_unique<TaggedReader>(context, output);
}

}  // namespace moerun::reply
