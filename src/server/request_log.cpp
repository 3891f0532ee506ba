#include "server/request_log.h"

#include <fmt/core.h>

#include <cmath>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "server/json.h"
#include "server/reply.h"

namespace moerun::server {
namespace {

constexpr std::size_t kMostWaitingBytes = 1 << 20;
constexpr auto kLastWrites = std::chrono::milliseconds(200);

double seconds(ReplyTimes::Clock::duration duration) {
  return std::chrono::duration<double>(duration).count();
}

Json fields_of(const RequestRecord& record) {
  Json fields = {{"time", utc_text(unix_time())},
                 {"id", record.id},
                 {"route", record.route.empty() ? "-" : record.route},
                 {"status", record.status}};
  const auto add_time = [&](const char* name, std::optional<double> time) {
    if (time) {
      fields[name] = std::round(*time * 1e4) / 10;
    }
  };
  if (record.reply) {
    fields["prompt_tokens"] = record.reply->prompt_tokens;
    fields["cached_tokens"] = record.reply->cached_tokens;
    fields["completion_tokens"] = record.reply->tokens;
    fields["draft_tokens"] = record.reply->drafts;
    fields["kept_draft_tokens"] = record.reply->kept_drafts;
  }
  add_time("queue_ms", record.queue_time());
  add_time("first_token_ms", record.first_token_time());
  add_time("total_ms", seconds(ReplyTimes::Clock::now() - record.arrival));
  return fields;
}

// No value has a blank or a quote.
std::string plain_text(const Json& fields) {
  std::string line;
  for (const auto& [name, value] : fields.items()) {
    line += fmt::format("{}{}={}", line.empty() ? "" : " ", name,
                        value.is_string() ? value.get<std::string>() : json_text(value));
  }
  return line;
}

}  // namespace

std::optional<double> RequestRecord::queue_time() const {
  if (!reply || !reply->times.started) {
    return std::nullopt;
  }
  return seconds(*reply->times.started - reply->times.queued);
}

std::optional<double> RequestRecord::first_token_time() const {
  if (!reply || reply->times.token_steps == 0) {
    return std::nullopt;
  }
  return seconds(reply->times.first_token - arrival);
}

std::optional<double> RequestRecord::time_per_token() const {
  if (!reply || reply->times.token_steps < 2) {
    return std::nullopt;
  }
  const ReplyTimes& times = reply->times;
  return seconds(times.last_token - times.first_token) / static_cast<double>(times.token_steps - 1);
}

RequestLog::RequestLog(LogFormat format)
    : format_(format), thread_([this](const std::stop_token& stop) { write_lines(stop); }) {}

void RequestLog::add(const RequestRecord& record) {
  if (format_ == LogFormat::off) {
    return;
  }
  const Json fields = fields_of(record);
  const std::string line = format_ == LogFormat::json ? json_text(fields) : plain_text(fields);
  const std::scoped_lock lock(mutex_);
  if (waiting_.size() < kMostWaitingBytes) {
    waiting_ += line + "\n";
    changed_.notify_all();
  }
}

void RequestLog::flush() {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, kLastWrites, [this] { return waiting_.empty() && !is_writing_; });
}

void RequestLog::write_lines(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  while (changed_.wait(lock, stop, [this] { return !waiting_.empty(); })) {
    const std::string lines = std::exchange(waiting_, {});
    is_writing_ = true;
    lock.unlock();
    std::fwrite(lines.data(), 1, lines.size(), stderr);
    lock.lock();
    is_writing_ = false;
    changed_.notify_all();
  }
}

}  // namespace moerun::server
