// The choices of one reply, read a token at a time.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "runner/model_text.h"
#include "runner/shared_engine.h"
#include "text/reply_parser.h"

namespace moerun {

enum class Ending : std::uint8_t {
  none,
  stop_token,
  stop_string,
  tool_calls,  // It stopped in one of those ways, or at its first call, and has called a tool.
  max_tokens,
  context,
  cancelled,
};

// Whether it reached a limit. More may have been meant to follow, even after whole calls.
constexpr bool is_cut(Ending ending) {
  return ending == Ending::max_tokens || ending == Ending::context;
}

// The counts are over all choices so far.
struct ReplyStatus {
  std::int64_t prompt_tokens = 0;     // Each prompt counts once, however many choices it has.
  std::int64_t cached_tokens = 0;     // Of those.
  std::int64_t tokens = 0;            // Drawn and kept, stop tokens included.
  std::int64_t reasoning_tokens = 0;  // Of those.
  std::int64_t drafts = 0;            // That steps checked.
  std::int64_t kept_drafts = 0;       // Of those.
  Ending ending = Ending::none;       // Once all have ended, that of the last.
  ReplyTimes times{};
};

// What one token added to one choice.
struct Delta {
  int choice = 0;
  const TokenEvent& event;
  bool keeps_token = true;  // As ReplyOptions::keeps_tokens.
  std::vector<ReplyEvent> pieces{};
  Ending ending = Ending::none;  // Anything else is in the choice's last delta.
  std::string stop_string{};     // That ended it, if one did.

  // Whether the event's token is a part of the text.
  [[nodiscard]] bool shows_token() const {
    return keeps_token && event.finish != Finish::stop_token && event.finish != Finish::dead_end;
  }
};

// One thread at a time may use it. Destroying it cancels the reply.
class ReplyStream {
 public:
  ReplyStream(std::shared_ptr<SharedEngine> engine, std::shared_ptr<const ModelText> text,
              std::vector<Request> requests, ReplyFormat format, ReplyOptions options);

  // Gives the deltas of the steps that others have run, each once `status` counts it, and never
  // waits. Throws an Error on reaching logits that are not finite.
  void read(const std::function<void(Delta&)>& take);
  [[nodiscard]] bool can_read() const { return request_ && request_->has_tokens(); }

  // For one choice: waits for one step at most, and returns what is new, which may be nothing.
  std::vector<ReplyEvent> advance();

  // Ends the reply unless it has ended, and returns the text that was held back.
  std::vector<ReplyEvent> cancel();

  [[nodiscard]] bool has_ended() const { return status_.ending != Ending::none; }
  [[nodiscard]] const ReplyStatus& status() const { return status_; }

 private:
  struct Choice {
    std::optional<ReplyParser> parser;  // Only while it runs, since each has a copy of the stops.
    bool has_called = false;
    bool has_ended = false;
    int silent_tokens = 0;  // Since the last piece. They count as of the next one's kind.
  };

  void parse(Choice& choice, Delta& delta) const;
  void count(Choice& choice, const Delta& delta);
  void end(Choice& choice, const Delta& delta);

  std::shared_ptr<const ModelText> text_;
  ReplyFormat format_;
  ReplyOptions options_;
  std::vector<Choice> choices_;
  std::size_t ended_choices_ = 0;
  ReplyStatus status_;
  std::unique_ptr<RunningRequest> request_;  // Until it ends.
};

}  // namespace moerun
