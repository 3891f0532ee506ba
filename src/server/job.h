// One generation under way: from the engine's tokens to the bytes of its answer.
#pragma once

#include <optional>
#include <string>

#include "server/generation.h"

namespace moerun::server {

// One thread at a time may use it. Destroying it cancels the generation.
class Job {
 public:
  // Queues the generation. It takes what it will hold out of the request's reservation.
  Job(const ApiRequest& request, Generation generation);

  struct Output {
    std::string bytes;  // Of a stream; or else the whole answer, at the end.
    bool is_last = false;
    std::optional<ApiError> error{};  // That ended it. A stream's bytes tell of it.
    ReplyStatus status{};
  };

  // What has come since the last call, and then a ping or a failure if there is one.
  Output write(bool pings, std::optional<ApiError> failure);

  [[nodiscard]] bool can_write() const { return stream_ && stream_->can_read(); }

  // Any thread may ask these three.
  [[nodiscard]] bool streams() const { return reply_->streams(); }
  [[nodiscard]] Dialect dialect() const { return reply_->dialect(); }
  [[nodiscard]] bool is_slow() const { return is_slow_; }  // Whether `write` may take long.

 private:
  void take(const Delta& delta);

  Reservation memory_;
  std::size_t fixed_bytes_;  // Of that, besides what the reply holds.
  bool is_slow_;
  bool has_begun_ = false;
  std::unique_ptr<Reply> reply_;
  std::optional<ApiError> refusal_;
  std::optional<ReplyStream> stream_;
};

}  // namespace moerun::server
