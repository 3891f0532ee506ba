// What `generate` and `chat` share: from messages to a reply on the screen.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cli/commands.h"
#include "runner/runner.h"

namespace moerun::cli {

// Of the user, or of the assistant.
struct Turn {
  std::string content;
  std::string reasoning{};
};

// As a chat request lists them. The first turn is the user's.
Json messages_of(const std::vector<Turn>& turns);

class Speaker {
 public:
  // Reads all but the weights. `options` outlives it, and may change between replies. A raw speaker
  // needs no template.
  Speaker(const ChatOptions& options, bool is_raw);

  // The turns alternate, and the first and last are the user's.
  [[nodiscard]] ChatPrompt prompt_for(const std::vector<Turn>& turns) const;
  [[nodiscard]] ChatPrompt raw_prompt(const std::string& text) const {
    return runner_.raw_prompt(text);
  }

  void constrain(ChatPrompt& prompt, const std::string& schema_file) const {
    runner_.constrain_answer(prompt, read_file(schema_file), schema_file);
  }

  // Loads the weights, and returns the context in tokens.
  int load(const Demand& demand);

  // Shows the reply and then its rates, and stops early once `interrupted` or out of readers. Gives
  // nothing if that was before the first token.
  std::optional<Turn> reply_to(const ChatPrompt& prompt);

  [[nodiscard]] SamplingRule sampling() const { return runner_.text().sampling(options_.sampling); }

  // False once the pipe on standard output is closed.
  [[nodiscard]] bool has_reader() const { return has_reader_; }

 private:
  const ChatOptions& options_;
  Runner runner_;
  bool has_reader_ = true;
};

}  // namespace moerun::cli
