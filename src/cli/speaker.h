// What `generate` and `chat` share: from messages to a reply on the screen.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cli/setup.h"
#include "engine/engine.h"
#include "engine/generation_config.h"
#include "text/chat_format.h"

namespace moerun::cli {

// Of the user, or of the assistant.
struct Turn {
  std::string content;
  std::string reasoning{};
};

class Speaker {
 public:
  // Reads all but the weights. `options` outlives it. A raw speaker needs no template.
  Speaker(const ChatOptions& options, bool is_raw);

  // The turns alternate, and the first and last are the user's.
  [[nodiscard]] ChatPrompt prompt_for(const std::vector<Turn>& turns) const;
  [[nodiscard]] ChatPrompt raw_prompt(const std::string& text) const;

  // Loads the weights, and returns the context in tokens.
  int load(const Demand& demand);

  // Shows the reply and then its rates, and stops early once `interrupted` or out of readers. Gives
  // nothing if that was before the first token.
  std::optional<Turn> reply_to(const ChatPrompt& prompt);

  // False once the pipe on standard output is closed.
  [[nodiscard]] bool has_reader() const { return has_reader_; }

 private:
  [[nodiscard]] ChatPrompt checked(ChatPrompt prompt) const;
  [[nodiscard]] Request make_request(const ChatPrompt& prompt) const;

  const ChatOptions& options_;
  Setup setup_;
  Tokenizer tokenizer_;
  GenerationConfig config_;
  std::optional<ChatFormat> format_;
  int context_ = 0;
  bool reuses_prefixes_ = false;
  std::unique_ptr<Backend> backend_;
  std::optional<Engine> engine_;
  bool has_reader_ = true;
};

}  // namespace moerun::cli
