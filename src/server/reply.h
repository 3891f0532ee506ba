// The one stream of deltas, as an API writes it.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <utility>

#include "runner/reply_stream.h"
#include "server/api_error.h"

namespace moerun::server {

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

  // The most memory that it takes until its answer is written, if no more is added.
  [[nodiscard]] virtual std::size_t held_bytes() const { return held_bytes_ + output_.capacity(); }

  ReplyStatus usage;  // The caller keeps it up to date.

 protected:
  // These two write only in a stream. An event's data is its parts, joined.
  void send_event(std::string_view name, std::initializer_list<std::string_view> parts);
  void send_named(const Json& data);  // With its "type" as the event's name.

  // The object, with the counts of drafts if there were any.
  [[nodiscard]] Json with_drafts(Json counts) const;

  // This writes only outside one.
  void send_whole(std::string body);

  // Each counts toward `held_bytes`. The second is for a piece that is kept as JSON values, and is
  // written again at the end.
  void hold(std::size_t bytes) { held_bytes_ += bytes; }
  void hold(const ReplyEvent& piece);

 private:
  Dialect dialect_;
  bool streams_;
  std::string output_;
  std::size_t held_bytes_ = 0;
};

// The prefix and 24 random hexadecimal digits.
std::string new_id(std::string_view prefix);

std::int64_t unix_time();

// As RFC 3339 writes it.
std::string utc_text(std::int64_t unix_time);

}  // namespace moerun::server
