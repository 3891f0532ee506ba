#include "cli/speaker.h"

#include <chrono>
#include <nlohmann/json.hpp>

#include "cli/console.h"
#include "cli/meter.h"
#include "cli/reply_view.h"

namespace moerun::cli {
namespace {

std::string rate_text(std::int64_t tokens, std::chrono::duration<double> elapsed) {
  const double rate = tokens == 0 ? 0 : static_cast<double>(tokens) / elapsed.count();
  return fmt::format("{}, {:.1f} tok/s", count_text(tokens, "token"), rate);
}

std::string rates_of(const ReplyStatus& status) {
  const ReplyTimes& times = status.times;
  const std::int64_t reused = status.cached_tokens;
  const std::string cached =
      reused == 0 ? "" : fmt::format("cached: {}; ", count_text(reused, "token"));
  const std::string drafts = status.drafts == 0 ? ""
                                                : fmt::format("; drafts: {} of {} kept",
                                                              status.kept_drafts, status.drafts);
  // The prompt's last step gives the first token, so decoding gives the others.
  return fmt::format("{}prefill: {}; decode: {}{}", cached,
                     rate_text(status.prompt_tokens - reused, times.first_token - times.queued),
                     rate_text(status.tokens - 1, times.last_token - times.first_token), drafts);
}

// Empty if the reply came to its own end.
std::string why_cut(const ReplyStatus& status, int context) {
  switch (status.ending) {
    case Ending::max_tokens:
      return fmt::format("it reached the limit of {}", count_text(status.tokens, "token"));
    case Ending::context:
      return fmt::format("it filled the context of {} tokens", context);
    case Ending::cancelled:
      return "it was interrupted";
    default:
      return "";
  }
}

}  // namespace

Json messages_of(const std::vector<Turn>& turns) {
  Json messages = Json::array();
  for (const Turn& turn : turns) {
    const char* const role = messages.size() % 2 == 0 ? "user" : "assistant";
    messages.push_back({{"role", role}, {"content", turn.content}});
    if (!turn.reasoning.empty()) {
      messages.back()["reasoning_content"] = turn.reasoning;
    }
  }
  return messages;
}

Speaker::Speaker(const ChatOptions& options, bool is_raw)
    : options_(options), runner_(options.model, options.chat_template, tell) {
  if (!is_raw) {
    runner_.require_template();
  }
}

ChatPrompt Speaker::prompt_for(const std::vector<Turn>& turns) const {
  return runner_.chat_prompt({{"messages", messages_of(turns)}}, options_);
}

int Speaker::load(const Demand& demand) {
  load_with_meter(runner_, demand);
  return runner_.context();
}

std::optional<Turn> Speaker::reply_to(const ChatPrompt& prompt) {
  ReplyView view;
  Turn turn;
  const auto take = [&](const std::vector<ReplyEvent>& events) {
    view.show(events);
    for (const ReplyEvent& event : events) {
      (event.kind == ReplyEvent::Kind::reasoning ? turn.reasoning : turn.content) += event.text;
    }
  };
  const std::int64_t prefilled_before = runner_.engine().statistics().prefilled_tokens;
  ReplyStream reply = runner_.reply(prompt, options_);
  Meter meter("reading the prompt");
  try {
    while (!reply.has_ended()) {
      const std::vector<ReplyEvent> events = reply.advance();
      if (const ReplyStatus& status = reply.status(); status.tokens == 0) {
        meter.show(runner_.engine().statistics().prefilled_tokens - prefilled_before,
                   status.prompt_tokens - status.cached_tokens);
      } else {
        meter.erase();
      }
      take(events);
      if (interrupted() || !view.has_reader()) {
        take(reply.cancel());
      }
    }
  } catch (const Error&) {
    if (reply.status().tokens > 0) {
      view.finish();  // So that the message starts a line.
    }
    throw;
  }
  meter.erase();
  view.finish();
  has_reader_ = view.has_reader();

  if (reply.status().tokens == 0) {
    tell("interrupted during prefill");
    return std::nullopt;
  }
  if (const std::string why = why_cut(reply.status(), runner_.context()); !why.empty()) {
    tell(fmt::format("[the reply was cut off: {}]", why));
  }
  tell(rates_of(reply.status()));
  return turn;
}

}  // namespace moerun::cli
