#pragma once

#include <deque>

#include "text/jinja/value.h"

namespace moerun::jinja {

// The state behind `loop`. It reads ahead only when asked for what needs that, since a loop's
// condition may depend on what earlier turns did.
class Loop {
 public:
  explicit Loop(Stream source) : source_(std::move(source)) {}

  // The element of the next turn, if any.
  std::optional<Value> advance();

  // Stops reading the source, which may refer to scopes that are about to end.
  void finish() { source_ = nullptr; }

  Value attribute(const Value& name);

 private:
  bool read_ahead();
  std::int64_t length();

  Stream source_;
  std::deque<Value> ahead_;
  Budget::Allocation allocation_{sizeof(Loop)};
  std::size_t most_ahead_ = 0;
  Value previous_;
  Value current_;
  std::int64_t index_ = -1;
};

}  // namespace moerun::jinja
