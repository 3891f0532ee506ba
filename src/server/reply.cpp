#include "server/reply.h"

#include <fmt/core.h>

#include <ctime>

#include "base/json_field.h"
#include "runner/random_number.h"
#include "server/json.h"

namespace moerun::server {

void Reply::ping() {
  output_ += ": ping\n\n";
}

void Reply::fail(const ApiError& error) {
  if (streams_) {
    send_event(dialect_ == Dialect::anthropic ? "error" : "", error.json_text(dialect_));
  }
}

void Reply::send_data(const Json& data) {
  if (streams_) {
    send_event("", json_text(data));
  }
}

void Reply::send_named(const Json& data) {
  if (streams_) {
    send_event(Field(data)["type"].text(), json_text(data));
  }
}

void Reply::send_done() {
  if (streams_) {
    send_event("", "[DONE]");
  }
}

void Reply::send_whole(const Json& body) {
  if (!streams_) {
    output_ = json_text(body);
  }
}

void Reply::send_event(std::string_view name, std::string_view data) {
  if (!name.empty()) {
    output_ += fmt::format("event: {}\n", name);
  }
  output_ += fmt::format("data: {}\n\n", data);
}

std::string new_id(std::string_view prefix) {
  return fmt::format("{}{:016x}{:08x}", prefix, random_number(), random_number() >> 32);
}

std::int64_t unix_time() {
  return std::time(nullptr);
}

}  // namespace moerun::server
