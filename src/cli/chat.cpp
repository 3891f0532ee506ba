#include <algorithm>

#include "base/fail.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/line_reader.h"
#include "cli/speaker.h"

namespace moerun::cli {
namespace {

constexpr const char* kHelp =
    "/clear     Start a new conversation\n"
    "/undo      Take back the last message and its reply\n"
    "/exit      Leave, as Ctrl-D does\n"
    "Alt-Enter  Start a new line in the message\n"
    "Ctrl-C     Stop the reply, or drop the message";

// A slash and one word, perhaps with blanks after it. Anything else, such as a path, is a message.
std::optional<std::string_view> command_in(std::string_view line) {
  line = line.substr(0, line.find_last_not_of(" \t") + 1);
  const auto is_letter = [](char byte) { return byte >= 'a' && byte <= 'z'; };
  if (line.starts_with('/') && std::ranges::all_of(line.substr(1), is_letter)) {
    return line;
  }
  return std::nullopt;
}

class Chat {
 public:
  explicit Chat(const ChatOptions& options)
      : speaker_(options, /*is_raw=*/false), context_(speaker_.load(serving_demand(1))) {}

  void run() {
    if (input_.is_terminal()) {
      tell("Type /help for the commands, and Ctrl-D to leave.");
    }
    while (speaker_.has_reader()) {
      if (input_.is_terminal()) {
        catch_interrupt(SecondInterrupt::is_ignored);
      }
      const std::optional<std::string> line = input_.read();
      if (!line || command_in(*line) == "/exit") {
        return;
      }
      if (const std::optional<std::string_view> command = command_in(*line)) {
        obey(*command);
      } else if (line->find_first_not_of(" \t\n") != line->npos) {
        answer(*line);
      }
    }
  }

 private:
  // A person can try again, but the rest of a script would make no sense.
  void refuse(std::string_view reason) const {
    if (!input_.is_terminal()) {
      fail("{}", reason);
    }
    tell(without_controls(reason));
  }

  void obey(std::string_view command) {
    if (command == "/help") {
      tell(kHelp);
    } else if (command == "/clear" || command == "/undo") {
      turns_.resize(command == "/clear" || turns_.empty() ? 0 : turns_.size() - 2);
      tell(fmt::format("the conversation has {}", count_text(std::ssize(turns_), "message")));
    } else {
      refuse(fmt::format("{} is not a command; /help lists them", command));
    }
  }

  void answer(const std::string& message) {
    std::vector<Turn> turns = turns_;
    turns.push_back({message});
    ChatPrompt prompt;
    try {
      prompt = speaker_.prompt_for(turns);
    } catch (const Error& error) {
      return refuse(error.what());
    }
    if (std::ssize(prompt.tokens) > context_) {
      return refuse(fmt::format(
          "the context is full: with this message the conversation has {} tokens, and {} fit. {}",
          prompt.tokens.size(), context_,
          turns_.empty() ? "Shorten it, or raise --context" : "Make room with /undo or /clear"));
    }
    if (std::optional<Turn> reply = speaker_.reply_to(prompt)) {
      turns.push_back(std::move(*reply));
      turns_ = std::move(turns);
    }
  }

  Speaker speaker_;
  int context_;
  LineReader input_;
  std::vector<Turn> turns_;  // Messages, each with its reply.
};

}  // namespace

int chat(const ChatOptions& options) {
  Chat(options).run();
  return 0;
}

}  // namespace moerun::cli
