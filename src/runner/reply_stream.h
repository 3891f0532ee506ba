// One reply, read a step at a time.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "runner/shared_engine.h"
#include "text/reply_parser.h"

namespace moerun {

enum class Ending : std::uint8_t {
  none,
  stop,  // A stop token or a stop string.
  max_tokens,
  context,
  cancelled,
};

struct ReplyStatus {
  int prompt_tokens = 0;
  int cached_tokens = 0;  // Of the prompt.
  int tokens = 0;         // Drawn so far, a stop token included.
  Ending ending = Ending::none;
};

// One thread at a time may use it. Destroying it cancels the reply.
class ReplyStream {
 public:
  ReplyStream(std::shared_ptr<SharedEngine> engine, Request request, ReplyParser parser);

  // Waits for one step at most, and returns what is new, which may be nothing.
  std::vector<ReplyEvent> advance();

  // Ends the reply unless it has ended, and returns the text that was held back.
  std::vector<ReplyEvent> cancel();

  [[nodiscard]] bool has_ended() const { return status_.ending != Ending::none; }
  [[nodiscard]] const ReplyStatus& status() const { return status_; }

 private:
  std::vector<ReplyEvent> end(Ending ending);

  ReplyStatus status_;
  ReplyParser parser_;
  std::optional<RunningRequest> request_;  // Until it ends.
};

}  // namespace moerun
