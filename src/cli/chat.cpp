#include <algorithm>
#include <cctype>

#include "base/fail.h"
#include "checkpoint/hub/settings.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/line_reader.h"
#include "cli/settings.h"
#include "cli/speaker.h"
#include "cli/transcript.h"

namespace moerun::cli {
namespace {

constexpr const char* kHelp =
    "/system TEXT     Set the system message. Alone it shows it, and \"off\" removes it\n"
    "/set NAME VALUE  Change a setting, such as temperature. Alone it lists them\n"
    "/save FILE       Write the conversation as JSON\n"
    "/load FILE       Go on with a saved conversation\n"
    "/clear           Start a new conversation\n"
    "/undo            Take back the last message and its reply\n"
    "/exit            Leave, as Ctrl-D does\n"
    "Alt-Enter        Start a new line in the message\n"
    "Ctrl-C           Stop the reply, or drop the message";

constexpr std::string_view kBlanks = " \t\n";

// A text's first word, and the rest without the blanks around it.
struct Words {
  explicit Words(std::string_view text) : first(text.substr(0, text.find_first_of(kBlanks))) {
    text.remove_prefix(std::min(text.find_first_not_of(kBlanks, first.size()), text.size()));
    rest = text.substr(0, text.find_last_not_of(kBlanks) + 1);
  }

  std::string first;
  std::string rest;
};

// A slash and letters. Anything else, such as a path or Qwen's /no_think, starts a message.
bool is_command(std::string_view word) {
  const auto is_letter = [](unsigned char byte) { return std::isalpha(byte) != 0 || byte == '?'; };
  return word.starts_with('/') && std::ranges::all_of(word.substr(1), is_letter);
}

// No shell has seen the name.
std::filesystem::path file_in(const Words& command) {
  std::string name = command.rest;
  if (name.size() > 1 && name.front() == name.back() && (name[0] == '"' || name[0] == '\'')) {
    name = name.substr(1, name.size() - 2);
  }
  if (name.empty()) {
    fail("{} needs the name of a file", command.first);
  }
  return name.starts_with("~/") ? hub::home_folder().string() + name.substr(1) : name;
}

class Chat {
 public:
  explicit Chat(ChatOptions options)
      : options_(std::move(options)),
        speaker_(options_, /*is_raw=*/false),
        context_(speaker_.load(serving_demand(1))) {}

  void run() {
    if (input_.is_terminal()) {
      tell("Type /help for the commands, and Ctrl-D to leave.");
    }
    while (speaker_.has_reader()) {
      if (input_.is_terminal()) {
        catch_interrupt(SecondInterrupt::is_ignored);
      }
      const std::optional<std::string> line = input_.read();
      const Words words(line.value_or("/exit"));
      if (words.first == "/exit" || words.first == "/quit" || words.first == "/bye") {
        return;
      }
      if (is_command(words.first)) {
        try {
          obey(words);
        } catch (const Error& error) {
          refuse(error.what());
        }
      } else if (line && line->find_first_not_of(kBlanks) != line->npos) {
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
    tell(reason);
  }

  void obey(const Words& command) {
    const std::string& name = command.first;
    if (name == "/help" || name == "/?") {
      tell(kHelp);
    } else if (name == "/system") {
      set_system(command.rest);
    } else if (name == "/set") {
      set(Words(command.rest));
    } else if (name == "/save") {
      save_transcript({options_.system, turns_}, file_in(command));
      tell(fmt::format("saved {}", count_text(std::ssize(turns_), "message")));
    } else if (name == "/load") {
      Transcript loaded = load_transcript(file_in(command));
      options_.system = std::move(loaded.system);
      turns_ = std::move(loaded.turns);
      tell_length();
    } else if (name != "/clear" && name != "/undo") {
      fail("{} is not a command; /help lists them. To send it, put a space before it", name);
    } else if (!command.rest.empty()) {
      fail("{} takes nothing after it", name);
    } else {
      turns_.resize(name == "/clear" || turns_.empty() ? 0 : turns_.size() - 2);
      tell_length();
    }
  }

  void tell_length() const {
    tell(fmt::format("the conversation has {}", count_text(std::ssize(turns_), "message")));
  }

  void set_system(const std::string& text) {
    if (!text.empty()) {
      options_.system = text == "off" ? std::nullopt : std::optional(text);
    }
    tell(options_.system ? "the system message is: " + *options_.system
                         : "there is no system message");
  }

  void set(const Words& setting) {
    if (setting.first.empty()) {
      tell(settings_text(options_, speaker_.sampling()));
    } else if (setting.rest.empty()) {
      fail("give a name and a value, as in /set temperature 0.7; /set lists the names");
    } else {
      change_setting(options_, setting.first, setting.rest);
      tell(fmt::format("{} is {}", setting.first, setting.rest));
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

  ChatOptions options_;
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
