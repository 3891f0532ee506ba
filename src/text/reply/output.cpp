#include "text/reply/output.h"

#include <utility>

namespace moerun::reply {

void Output::write(Kind kind, std::string_view marked) {
  const std::string text = unmarked(marked);
  if (kind != Kind::content) {
    if (!text.empty()) {
      flush();
      append(kind, text);
    }
    return;
  }
  for (const char byte : text) {
    if (stopped_) {
      return;
    }
    std::string passed;
    const std::optional<std::string_view> stop = stops_.add(byte, passed);
    append(kind, passed);
    if (stop) {
      stop_string_ = *stop;
      stopped_ = true;
    }
  }
}

void Output::add(ReplyEvent event) {
  if (event.kind != Kind::tool_call) {
    return write(event.kind, event.text);
  }
  flush();
  if (!stopped_) {
    events_.push_back(std::move(event));
  }
}

void Output::flush() {
  append(Kind::content, stops_.release());
}

void Output::stop() {
  flush();
  stopped_ = true;
}

std::vector<ReplyEvent> Output::take() {
  return std::exchange(events_, {});
}

void Output::append(Kind kind, std::string_view text) {
  if (stopped_ || text.empty()) {
    return;
  }
  if (events_.empty() || events_.back().kind != kind) {
    events_.emplace_back().kind = kind;
  }
  events_.back().text += text;
}

}  // namespace moerun::reply
