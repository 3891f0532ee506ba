#include "text/reply/call_finder.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "text/reply/element_tags.h"

namespace moerun::reply {
namespace {

// The start tags, and how a call begins when its tag is missing.
std::vector<std::string> starts_of(const Context& context) {
  const Syntax& syntax = context.syntax();
  std::vector<std::string> starts = context.block_starts();
  if (context.format().has_exact_calls) {
    return starts;
  }
  if (syntax.form == CallForm::python) {
    starts.emplace_back("[");
  } else if (syntax.form == CallForm::braced) {
    starts.emplace_back(syntax.name_prefix);
  } else if (syntax.form == CallForm::json && !syntax.lists_calls) {
    starts.emplace_back("{\"name\"");
  }
  if (syntax.elements != nullptr && !syntax.elements->call_start.empty()) {
    starts.emplace_back(syntax.elements->call_start);
  } else if (syntax.elements != nullptr) {
    const std::vector<std::string> keys = context.forms(syntax.elements->key_start);
    for (const auto& [name, schema] : context.format().tools->items()) {
      for (const std::string& key : keys) {
        starts.insert(starts.end(), {name + key, std::string(name).append("\n").append(key)});
      }
    }
  }
  return starts;
}

bool is_one_of(const std::vector<std::string>& tags, std::string_view text) {
  return std::ranges::count(tags, text) > 0;
}

bool starts_one_of(const std::vector<std::string>& tags, std::string_view text) {
  return std::ranges::any_of(tags, [&](const std::string& tag) { return tag.starts_with(text); });
}

}  // namespace

CallFinder::CallFinder(const Context& context, CallSink& sink)
    : context_(context),
      sink_(sink),
      is_active_(context.format().tools && !context.block_starts().empty()),
      starts_(is_active_ ? starts_of(context) : std::vector<std::string>()),
      has_text_(context.format().continues && !context.format().is_thinking) {}

void CallFinder::read(char byte) {
  switch (state_) {
    case State::text:
      return read_text(byte);
    case State::opening:
      return read_opening(byte);
    case State::after_call:
      return read_after_call(byte);
    case State::block:
      if (const std::optional<std::string> rest = block_->read(byte)) {
        end_block(*rest);
      }
  }
}

void CallFinder::finish(ReplyEnd end) {
  while (state_ != State::text) {
    if (state_ == State::block) {
      end_block(block_->finish(end));
    } else if (state_ == State::after_call && !tag_.empty() &&
               starts_one_of(context_.block_ends(), tag_)) {
      held_ += std::exchange(tag_, "");
      add_calls(std::exchange(held_, ""), {});
    } else if (state_ == State::after_call) {
      resume_text();
    } else {
      state_ = State::text;
      held_ += std::exchange(tag_, "");
      add_text(std::exchange(held_, ""));
    }
  }
  add_text(starts_.release());
}

void CallFinder::read_all(std::string_view text) {
  for (const char byte : text) {
    read(byte);
  }
}

void CallFinder::read_text(char byte) {
  const char first_of_bare = context_.format().has_exact_calls ? '[' : '{';
  if (byte == first_of_bare && is_active_ && context_.syntax().is_bare && !has_text_) {
    add_text(starts_.release());
    return start_block({&byte, 1});
  }
  std::string text;
  const std::optional<std::string_view> start = starts_.add(byte, text);
  add_text(text);
  if (!start) {
    return;
  }
  const bool is_special =
      start->starts_with(kTokenMark) && context_.tokenizer().special_length(start->substr(1)) > 0;
  if (quote_ != '\0' && !is_special) {
    add_text(*start);
  } else if (is_one_of(context_.block_starts(), *start)) {
    state_ = State::opening;
    held_ = *start;
  } else {
    start_block(*start);
  }
}

// Waits for the first byte of the call itself, past any repeated start tag.
void CallFinder::read_opening(char byte) {
  if (tag_.empty() && is_blank(byte)) {
    held_ += byte;
    return;
  }
  tag_ += byte;
  if (is_one_of(context_.block_starts(), tag_)) {
    held_ += std::exchange(tag_, "");
  } else if (!starts_one_of(context_.block_starts(), tag_)) {
    start_block(std::exchange(tag_, ""));
  }
}

void CallFinder::start_block(std::string_view first_bytes) {
  const bool is_literal = context_.syntax().elements == nullptr || first_bytes.starts_with('{') ||
                          first_bytes.starts_with('[');
  const auto make = is_literal ? make_literal_reader : make_element_reader;
  block_ = make(context_, std::exchange(held_, ""), *this);
  state_ = State::block;
  follows_call_ = false;
  read_all(first_bytes);
}

void CallFinder::end_block(const std::string& rest) {
  block_.reset();
  state_ = follows_call_ ? State::after_call : State::text;
  read_all(rest);
}

// Drops end tags that the call did not need, be they repeated or misspelt.
void CallFinder::read_after_call(char byte) {
  if (tag_.empty() && is_blank(byte)) {
    held_ += byte;
    return;
  }
  tag_ += byte;
  constexpr std::size_t kLongest = 32;
  const bool may_be_misspelt = tag_.starts_with("</") && tag_.size() < kLongest && !is_blank(byte);
  if (is_one_of(context_.block_ends(), tag_) ||
      (may_be_misspelt && byte == '>' && has_near_word(tag_, context_.syntax().block_end))) {
    held_ += std::exchange(tag_, "");
    add_calls(std::exchange(held_, ""), {});
  } else if (byte == '>' ||
             (tag_ != "<" && !may_be_misspelt && !starts_one_of(context_.block_ends(), tag_))) {
    resume_text();
  }
}

void CallFinder::resume_text() {
  state_ = State::text;
  held_ += std::exchange(tag_, "");
  read_all(std::exchange(held_, ""));
}

void CallFinder::add_text(std::string_view text) {
  if (text.empty()) {
    return;
  }
  follows_call_ = false;
  has_text_ = has_text_ || !trim_start(text).empty();
  if (context_.syntax().form != CallForm::elements) {
    for (const char byte : text) {
      follow_quotes(byte);
    }
  }
  sink_.add_text(text);
}

void CallFinder::add_calls(std::string_view source, std::vector<ReplyEvent> events) {
  follows_call_ = true;
  quote_ = '\0';
  previous_ = '\n';
  sink_.add_calls(source, std::move(events));
}

// A call too broken to read is text, and a call that one of its strings quotes must be text too.
void CallFinder::follow_quotes(char byte) {
  const bool is_escaped = previous_ == '\\';
  if (byte == '\n' || (byte == quote_ && !is_escaped)) {
    quote_ = '\0';
  } else if (quote_ == '\0' && (byte == '"' || byte == '\'') &&
             std::string_view("=:,([{").find(previous_) != std::string_view::npos) {
    quote_ = byte;
  }
  if (is_escaped) {
    previous_ = '\0';
  } else if (byte != ' ') {
    previous_ = byte;
  }
}

}  // namespace moerun::reply
