#include "text/jinja/loop.h"

#include "base/error.h"
#include "text/jinja/arguments.h"

namespace moerun::jinja {

bool Loop::read_ahead() {
  auto element = source_ ? source_() : std::nullopt;
  if (!element) {
    return false;
  }
  ahead_.push_back(std::move(*element));
  if (ahead_.size() > most_ahead_) {
    ++most_ahead_;
    allocation_.grow(sizeof(Value));
  }
  return true;
}

std::optional<Value> Loop::advance() {
  if (ahead_.empty() && !read_ahead()) {
    return std::nullopt;
  }
  previous_ = std::exchange(current_, std::move(ahead_.front()));
  ahead_.pop_front();
  ++index_;
  return current_;
}

std::int64_t Loop::length() {
  while (read_ahead()) {
  }
  return index_ + 1 + std::ssize(ahead_);
}

Value Loop::attribute(const Value& name) {
  const std::string_view text = name.text();
  if (text == "index" || text == "index0") {
    return index_ + (text == "index" ? 1 : 0);
  }
  if (text == "first") {
    return index_ == 0;
  }
  if (text == "last") {
    return ahead_.empty() && !read_ahead();
  }
  if (text == "previtem" && index_ > 0) {
    return previous_;
  }
  if (text == "nextitem") {
    return !ahead_.empty() || read_ahead() ? ahead_.front() : Value::undefined(name);
  }
  if (text == "length") {
    return length();
  }
  if (text == "revindex" || text == "revindex0") {
    const int excluded = text == "revindex" ? 0 : 1;
    return length() - index_ - excluded;
  }
  if (text == "depth" || text == "depth0") {
    return text == "depth" ? 1 : 0;
  }
  if (text == "cycle") {
    return Value::function([turn = index_](const Arguments& arguments) {
      if (arguments.positional.empty()) {
        throw Error("loop.cycle needs values");
      }
      return arguments.positional[turn % arguments.positional.size()];
    });
  }
  if (text == "changed") {
    throw Error("loop.changed is not supported");
  }
  return Value::undefined(name);
}

}  // namespace moerun::jinja
