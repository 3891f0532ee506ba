// Reading calls whose markup may have slips.
//
// A block's reader follows every way to read its text at once. Each reading has a cost, for the
// slips that it assumes and for what it leaves at odds with the tool's schema. The cheapest gives
// the calls, and a tie leaves the text as content. Only a fixed number of readings are kept, so
// time is linear in the text.
#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply/context.h"

namespace moerun::reply {

// Gets each part of a text once, in order.
class CallSink {
 public:
  virtual ~CallSink() = default;
  virtual void add_text(std::string_view text) = 0;
  // What `source` means: calls, with content for any to a tool that was not offered. Mere markup
  // has no events.
  virtual void add_calls(std::string_view source, std::vector<ReplyEvent> events) = 0;
};

// Reads from where a call may start until it is known what the text was.
class BlockReader {
 public:
  virtual ~BlockReader() = default;

  // Once the block is over, gives the last bytes that are no part of it. They are never all.
  virtual std::optional<std::string> read(char byte) = 0;
  virtual std::string finish(ReplyEnd end) = 0;
};

// `opening` is the block's start tag and the blanks after it, or empty if the tag is missing. The
// context and the sink outlive the reader.
std::unique_ptr<BlockReader> make_element_reader(const Context& context, std::string opening,
                                                 CallSink& sink);
std::unique_ptr<BlockReader> make_literal_reader(const Context& context, std::string opening,
                                                 CallSink& sink);

// For a block that is the arguments of a call to `tool` and no more, and has no tags around it.
std::unique_ptr<BlockReader> make_arguments_reader(const Context& context, std::string tool,
                                                   CallSink& sink);

// Puts the cheapest first, and drops all past `limit`. Gives the least cost of those dropped.
template <class Reading>
std::optional<int> keep_cheapest(std::vector<Reading>& readings, std::size_t limit) {
  // They are nearly in order already.
  for (auto next = readings.begin(); next != readings.end(); ++next) {
    if (next != readings.begin() && next->cost < next[-1].cost) {
      const auto place =
          std::ranges::upper_bound(readings.begin(), next, next->cost, {}, &Reading::cost);
      std::rotate(place, next, next + 1);
    }
  }
  if (readings.size() <= limit) {
    return std::nullopt;
  }
  const int least = readings[limit].cost;
  readings.erase(readings.begin() + limit, readings.end());
  return least;
}

}  // namespace moerun::reply
