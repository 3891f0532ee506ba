#include "server/reply.h"

#include <fmt/chrono.h>

#include <ctime>
#include <nlohmann/json.hpp>

#include "base/json_field.h"
#include "runner/random_number.h"
#include "server/json.h"

namespace moerun::server {

void Reply::ping() {
  output_ += ": ping\n\n";
}

void Reply::fail(const ApiError& error) {
  send_event(dialect_ == Dialect::anthropic ? "error" : "", {error.json_text(dialect_)});
}

void Reply::send_event(std::string_view name, std::initializer_list<std::string_view> parts) {
  if (!streams_) {
    return;
  }
  output_ += name.empty() ? "data: " : fmt::format("event: {}\ndata: ", name);
  for (const std::string_view part : parts) {
    output_ += part;
  }
  output_ += "\n\n";
}

void Reply::send_named(const Json& data) {
  if (streams_) {
    send_event(Field(data)["type"].text(), {json_text(data)});
  }
}

Json Reply::with_drafts(Json counts) const {
  if (usage.drafts > 0) {
    counts["accepted_prediction_tokens"] = usage.kept_drafts;
    counts["rejected_prediction_tokens"] = usage.drafts - usage.kept_drafts;
  }
  return counts;
}

void Reply::send_whole(std::string body) {
  if (!streams_) {
    output_ = std::move(body);
  }
}

void Reply::hold(const ReplyEvent& piece) {
  constexpr std::size_t kCopies = 8;
  constexpr std::size_t kCallBytes = 2 << 10;
  const bool is_call = piece.kind == ReplyEvent::Kind::tool_call;
  hold(kCopies * most_json_bytes(piece.text) + (is_call ? kCallBytes : 0));
}

std::string new_id(std::string_view prefix) {
  return fmt::format("{}{:016x}{:08x}", prefix, random_number(), random_number() >> 32);
}

std::int64_t unix_time() {
  return std::time(nullptr);
}

std::string utc_text(std::int64_t unix_time) {
  return fmt::format("{:%FT%TZ}", fmt::gmtime(unix_time));
}

}  // namespace moerun::server
