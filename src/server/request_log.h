// One line on standard error for each request, with nothing of its text or its key.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <thread>

#include "runner/reply_stream.h"

namespace moerun::server {

// Of a request whose client left before its answer was whole, as nginx has it.
constexpr int kClientLeft = 499;

struct RequestRecord {
  std::string id;
  std::string_view route;  // As the server names it; empty if it has no such route.
  ReplyTimes::Clock::time_point arrival = ReplyTimes::Clock::now();  // Of the header's end.
  int status = 0;                      // Of the answer, or of the error that ended its stream.
  std::optional<ReplyStatus> reply{};  // If it asked for text.

  // In seconds, once the reply has come that far.
  [[nodiscard]] std::optional<double> queue_time() const;
  [[nodiscard]] std::optional<double> first_token_time() const;
  [[nodiscard]] std::optional<double> time_per_token() const;
};

enum class LogFormat : std::uint8_t { text, json, off };

// A thread of its own writes the lines, so a pipe that nobody reads stalls no request. Lines that
// would wait behind a megabyte of others are lost.
class RequestLog {
 public:
  explicit RequestLog(LogFormat format);

  void add(const RequestRecord& record);

  // Gives the lines that wait a moment to leave.
  void flush();

 private:
  void write_lines(const std::stop_token& stop);

  LogFormat format_;
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::string waiting_;
  bool is_writing_ = false;
  std::jthread thread_;
};

}  // namespace moerun::server
