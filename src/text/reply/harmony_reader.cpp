// gpt-oss writes messages as <|start|>assistant HEADER <|message|> TEXT <|end|>, and the prompt
// ends inside the first header. Some headers come out garbled, so none is required to be well
// formed.
#include <algorithm>
#include <array>
#include <utility>

#include "text/reply/block.h"
#include "text/reply/output.h"
#include "text/take_prefix.h"
#include "text/utf8.h"

namespace moerun::reply {
namespace {

// A real header is shorter even with a long tool name, so past this it is text.
constexpr std::size_t kMaxHeaderBytes = 256;

constexpr std::string_view kRecipient = "to=";
constexpr std::array<std::string_view, 8> kHeaderWords{"<|start|>", "<|channel|>", "<|constrain|>",
                                                       "assistant", "analysis",    "commentary",
                                                       "final",     "json"};

std::string_view first_word(std::string_view text) {
  return text.substr(0, text.find_first_of(" \t\r\n<{"));
}

// The tool that a header addresses, if any. It may stand before or after the channel.
std::string_view recipient_of(std::string_view header) {
  const std::size_t start = header.find(kRecipient);
  std::string_view name =
      start == header.npos ? "" : first_word(header.substr(start + kRecipient.size()));
  return take_prefix(name, syntax_of(Markup::harmony).name_prefix) || name != "assistant" ? name
                                                                                          : "";
}

bool names_channel(std::string_view header, std::string_view channel) {
  return header.find("<|channel|>" + std::string(channel)) != header.npos;
}

// What follows the words of a header that never got its <|message|>.
std::string_view stray_text(std::string_view header) {
  std::string_view rest = trim_start(header);
  if (!rest.starts_with("<|") && !rest.starts_with(kRecipient)) {
    return header;
  }
  const auto take_word = [&](std::string_view word) {
    // The reply may be cut off within the word.
    return take_prefix(rest, word.starts_with(rest) ? rest : word);
  };
  while (!rest.empty()) {
    if (rest.starts_with(kRecipient)) {
      rest.remove_prefix(first_word(rest).size());
    } else if (std::ranges::none_of(kHeaderWords, take_word)) {
      break;
    }
    rest = trim_start(rest);
  }
  return rest;
}

std::vector<std::string> channel_tags(const Context& context) {
  std::vector<std::string> tags;
  for (const char* tag :
       {"<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|call|>", "<|return|>"}) {
    tags.push_back(context.token_form(tag));
  }
  return tags;
}

class HarmonyReader final : public Reader, private CallSink {
 public:
  HarmonyReader(const Context& context, Output& output)
      : context_(context),
        output_(output),
        tags_(channel_tags(context)),
        in_header_(!context.format().continues && !context.format().is_thinking),
        kind_(context.format().is_thinking ? Kind::reasoning : Kind::content) {}

  void read(char byte) override {
    std::string text;
    const std::optional<std::string_view> tag = tags_.add(byte, text);
    read_text(text);
    if (tag) {
      read_tag(unmarked(*tag));
    }
  }

  void finish(ReplyEnd end) override {
    read_text(tags_.release());
    end_ = end;
    end_message(/*is_last=*/true);
  }

 private:
  void read_tag(std::string_view tag) {
    if (tag == "<|message|>") {
      if (in_header_) {
        start_body(held_);
      }
    } else if (tag == "<|call|>" || tag == "<|return|>") {
      end_message(/*is_last=*/true);
      output_.stop();
    } else if (tag == "<|end|>") {
      end_message(/*is_last=*/false);
    } else {
      if (!in_header_ || tag == "<|start|>") {
        end_message(/*is_last=*/false);
      }
      held_ += tag;
    }
  }

  void read_text(std::string_view text) {
    // A recipient must not end inside a character.
    const bool starts_character = !text.empty() && !is_continuation(text.front());
    if (in_header_ && held_.size() >= kMaxHeaderBytes && starts_character) {
      start_stray_body(/*is_reasoning=*/false);
    }
    if (in_header_) {
      held_ += unmarked(text);
    } else {
      read_body(text);
    }
  }

  void read_body(std::string_view text) {
    for (; call_ && !text.empty(); text.remove_prefix(1)) {
      if (const std::optional<std::string> rest = call_->read(text.front())) {
        end_call(*rest);
      }
    }
    write(text);
  }

  void start_body(std::string_view header) {
    const bool is_reasoning = names_channel(header, "analysis") && !names_channel(header, "final");
    kind_ = is_reasoning ? Kind::reasoning : Kind::content;
    if (const std::string_view tool = recipient_of(header);
        context_.format().tools && !tool.empty()) {
      kind_ = Kind::content;  // If it turns out to be no call.
      call_ = make_arguments_reader(context_, std::string(tool), *this);
    }
    in_header_ = false;
    starts_message_ = true;
    held_.clear();
  }

  void start_stray_body(bool is_reasoning) {
    const std::string all = held_;
    const std::string_view text = stray_text(all);
    start_body(std::string_view(all).substr(0, all.size() - text.size()));
    kind_ = is_reasoning && !call_ ? Kind::reasoning : kind_;
    read_text(text);
  }

  void end_message(bool is_last) {
    if (in_header_) {
      // The answer is the last message, so the scraps of a header before it are not.
      start_stray_body(!is_last && !names_channel(held_, "final"));
    }
    if (call_) {
      end_call(call_->finish(end_));
    }
    in_header_ = true;
    held_.clear();
  }

  void end_call(std::string_view rest) {
    call_.reset();
    write(last_kind_ == Kind::tool_call ? trim_start(rest) : rest);
  }

  void add_text(std::string_view text) override { write(text); }

  void add_calls(std::string_view /*source*/, std::vector<ReplyEvent> events) override {
    for (ReplyEvent& event : events) {
      output_.add(std::move(event));
    }
    last_kind_ = Kind::tool_call;
  }

  // Messages of one kind in a row become paragraphs.
  void write(std::string_view text) {
    if (text.empty()) {
      return;
    }
    if (std::exchange(starts_message_, false) && last_kind_ == kind_) {
      output_.write(kind_, "\n\n");
    }
    last_kind_ = kind_;
    output_.write(kind_, text);
  }

  const Context& context_;
  Output& output_;
  TagFinder tags_;
  bool in_header_;
  std::string held_;  // The header.
  std::unique_ptr<BlockReader> call_;
  ReplyEnd end_ = ReplyEnd::natural;  // Of the message.
  Kind kind_;
  std::optional<Kind> last_kind_;
  bool starts_message_ = false;
};

}  // namespace

std::unique_ptr<Reader> make_harmony_reader(const Context& context, Output& output) {
  return std::make_unique<HarmonyReader>(context, output);
}

}  // namespace moerun::reply
