#include "cli/speaker.h"

#include <chrono>
#include <nlohmann/json.hpp>

#include "cli/console.h"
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
  // The prompt's last step gives the first token, so each later token is one decode step.
  return fmt::format("{}prefill: {}; decode: {}", cached,
                     rate_text(status.prompt_tokens - reused, times.first_token - times.queued),
                     rate_text(status.tokens - 1, times.last_token - times.first_token));
}

Json& add_message(Json& request, const char* role, const std::string& content) {
  Json& message = request["messages"].emplace_back();
  message["role"] = role;
  message["content"] = content;
  return message;
}

}  // namespace

Speaker::Speaker(const ChatOptions& options, bool is_raw)
    : options_(options), runner_(options.model, options.chat_template, tell) {
  if (!is_raw) {
    runner_.require_template();
  }
}

ChatPrompt Speaker::prompt_for(const std::vector<Turn>& turns) const {
  Json request;
  for (std::size_t index = 0; index < turns.size(); ++index) {
    Json& message =
        add_message(request, index % 2 == 0 ? "user" : "assistant", turns[index].content);
    message["reasoning_content"] = turns[index].reasoning;
  }
  return runner_.chat_prompt(std::move(request), options_);
}

int Speaker::load(const Demand& demand) {
  runner_.load(demand);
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
  ReplyStream reply = runner_.reply(prompt, options_);
  try {
    while (!reply.has_ended()) {
      take(reply.advance());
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
  view.finish();
  has_reader_ = view.has_reader();

  if (reply.status().tokens == 0) {
    tell("interrupted during prefill");
    return std::nullopt;
  }
  if (reply.status().ending == Ending::context) {
    tell(fmt::format("the reply filled the context of {} tokens", runner_.context()));
  }
  tell(rates_of(reply.status()));
  return turn;
}

}  // namespace moerun::cli
