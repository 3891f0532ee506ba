// The one stream of events that every API translates.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "engine/request.h"
#include "server/api_error.h"
#include "text/reply_parser.h"

namespace moerun::server {

// In tokens, over all of a request's choices so far.
struct Usage {
  std::int64_t prompt = 0;
  std::int64_t cached = 0;  // Of the prompt's.
  std::int64_t completion = 0;
  std::int64_t reasoning = 0;  // Of the completion's.
};

enum class Ending : std::uint8_t { stop_token, stop_string, tool_calls, length };

// What one step added to one choice.
struct Delta {
  int choice = 0;
  const TokenEvent& event;
  bool keeps_token = true;  // False if the request wanted none, but only its prompt scored.
  std::vector<ReplyEvent> pieces{};
  std::optional<Ending> ending{};  // In the choice's last delta.
  std::string stop_string{};
};

// Writes one request's answer in its API's form: as server-sent events, or else whole at the end.
// The calls are `begin`, any number of `add` and `ping`, and then `end` or `fail`.
class Reply {
 public:
  Reply(Dialect dialect, bool streams) : dialect_(dialect), streams_(streams) {}
  virtual ~Reply() = default;

  virtual void begin() {}
  virtual void add(const Delta& delta) = 0;
  virtual void ping();
  virtual void end() = 0;
  virtual void fail(const ApiError& error);

  [[nodiscard]] Dialect dialect() const { return dialect_; }
  [[nodiscard]] bool streams() const { return streams_; }

  // What those calls wrote since it was last taken.
  std::string take_output() { return std::exchange(output_, {}); }

  Usage usage;  // The caller keeps it up to date.

 protected:
  // These three write only in a stream.
  void send_data(const Json& data);
  void send_named(const Json& data);  // With its "type" as the event's name.
  void send_done();

  // This writes only outside one.
  void send_whole(const Json& body);

 private:
  void send_event(std::string_view name, std::string_view data);

  Dialect dialect_;
  bool streams_;
  std::string output_;
};

// The prefix and 24 random hexadecimal digits.
std::string new_id(std::string_view prefix);

std::int64_t unix_time();

}  // namespace moerun::server
