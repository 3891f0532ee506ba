#include "text/chat/history.h"

#include <algorithm>
#include <utility>

#include "text/chat/results.h"
#include "text/reply/text_stream.h"

namespace moerun::chat {
namespace {

// For a template that needs a user's message where the history has none, as after compacting.
constexpr std::string_view kOpeningRequest = "Continue.";

void add_paragraph(std::string& text, const std::string& more) {
  text += text.empty() || more.empty() ? "" : "\n\n";
  text += more;
}

bool is_input(const Message& message) {
  return message.role == Role::user || message.role == Role::tool;
}

// Leaves at most one system message, which is first. A later one joins the text next to it: moved
// to the front, it would change the prompt's start and with it every cached token.
Messages fold_system_messages(Messages messages, bool takes_system) {
  Messages folded;
  std::string waiting;  // For the next message.
  const auto settle = [&] {
    if (!waiting.empty()) {
      folded.emplace_back().content = std::exchange(waiting, "");
    }
  };
  for (Message& message : messages) {
    if (message.role != Role::system || (folded.empty() && takes_system)) {
      if (is_input(message) && !waiting.empty()) {
        add_paragraph(waiting, message.content);
        message.content = std::exchange(waiting, "");
      }
      settle();
      folded.push_back(std::move(message));
    } else if (!folded.empty() && folded.back().role != Role::assistant) {
      add_paragraph(folded.back().content, message.content);
    } else {
      add_paragraph(waiting, message.content);
    }
  }
  settle();
  return folded;
}

// Qwen's templates take a user's message in these tags for a result.
bool is_query(const Message& message) {
  const std::string_view text = reply::trim_start(reply::trim_end(message.content));
  return message.role == Role::user &&
         !(text.starts_with("<tool_response>") && text.ends_with("</tool_response>"));
}

void add_opening_request(Messages& messages, const Conventions& conventions) {
  const auto first = std::ranges::find_if(
      messages, [](const Message& message) { return message.role != Role::system; });
  const bool opens_with_user = first != messages.end() && first->role == Role::user;
  if ((conventions.needs_first_user && !opens_with_user) ||
      (conventions.needs_some_user && std::ranges::none_of(messages, is_query))) {
    messages.emplace(first)->content = kOpeningRequest;
  }
}

Messages merge_repeated_roles(Messages messages) {
  Messages merged;
  for (Message& message : messages) {
    if (!merged.empty() && merged.back().role == message.role && message.role != Role::tool) {
      add_paragraph(merged.back().content, message.content);
      std::ranges::move(message.calls, std::back_inserter(merged.back().calls));
    } else {
      merged.push_back(std::move(message));
    }
  }
  return merged;
}

Message& add_answer(Messages& messages, std::string content) {
  Message& answer = messages.emplace_back();
  answer.role = Role::assistant;
  answer.content = std::move(content);
  return answer;
}

// Content that would be hidden with the reasoning of a finished turn joins that turn's answer.
Messages move_content_from_calls(Messages messages, const Conventions& conventions) {
  const auto is_answer = [](const Message& message) {
    return message.role == Role::assistant && message.calls.empty();
  };
  const auto hides_reasoning = [&](const Message& message) {
    return is_answer(message) || (message.role == Role::user && conventions.user_ends_reasoning);
  };
  const auto shown_from = std::find_if(messages.rbegin(), messages.rend(), hides_reasoning).base();
  Messages moved;
  std::string waiting;
  for (auto message = messages.begin(); message != messages.end(); ++message) {
    if (!message->calls.empty() && !message->content.empty()) {
      std::string content = std::exchange(message->content, "");
      if (conventions.beside_calls == BesideCalls::own_message) {
        add_answer(moved, std::move(content));
      } else {
        add_paragraph(message >= shown_from ? message->reasoning : waiting, content);
      }
    } else if (!waiting.empty() && is_answer(*message)) {
      add_paragraph(waiting, message->content);
      message->content = std::exchange(waiting, "");
    } else if (!waiting.empty() && message->role == Role::user) {
      add_answer(moved, std::exchange(waiting, ""));
    }
    moved.push_back(std::move(*message));
  }
  return moved;
}

// Gives each call a message of its own, with its result right after it.
Messages separate_calls(Messages messages) {
  Messages separated;
  for (auto next = messages.begin(); next != messages.end();) {
    separated.push_back(std::move(*next++));
    std::vector<Call> calls = std::exchange(separated.back().calls, {});
    for (std::size_t index = 0; index < calls.size(); ++index) {
      Message& own = index == 0 ? separated.back() : add_answer(separated, "");
      own.calls.push_back(std::move(calls[index]));
      if (next != messages.end() && next->role == Role::tool) {
        separated.push_back(std::move(*next++));
      }
    }
  }
  return separated;
}

}  // namespace

Messages fit_history(Messages messages, const Conventions& conventions) {
  messages = pair_results(std::move(messages), conventions);
  const auto last = std::find_if(messages.rbegin(), messages.rend(), [](const Message& message) {
    return message.role != Role::system;
  });
  const bool ends_with_user = last != messages.rend() && last->role == Role::user;
  const bool takes_system =
      conventions.takes_system && (ends_with_user || !conventions.needs_last_user_for_system);
  messages = fold_system_messages(std::move(messages), takes_system);
  add_opening_request(messages, conventions);
  if (!conventions.takes_repeated_roles) {
    messages = merge_repeated_roles(std::move(messages));
  }
  if (conventions.beside_calls != BesideCalls::content) {
    messages = move_content_from_calls(std::move(messages), conventions);
  }
  if (conventions.calls_per_message == 1) {
    messages = separate_calls(std::move(messages));
  }
  return messages;
}

}  // namespace moerun::chat
