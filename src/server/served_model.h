#pragma once

#include <optional>
#include <string>
#include <utility>

#include "runner/runner.h"

namespace moerun::server {

// All that reading requests and writing replies need of a model. Any thread may read it.
struct ServedModel {
  ServedModel(Runner loaded, ConversationOptions flags, std::optional<std::string> own_name = {})
      : runner(std::move(loaded)),
        defaults(std::move(flags)),
        alias(std::move(own_name)),
        bos_token(named_token(runner.setup().checkpoint, "bos_token")),
        eos_token(named_token(runner.setup().checkpoint, "eos_token")) {}

  [[nodiscard]] const std::string& name() const {
    return alias ? *alias : runner.setup().model.name;
  }

  // The bytes that a client is shown for a token.
  [[nodiscard]] std::string_view bytes_of(TokenId token) const {
    return runner.text().tokenizer.bytes_of(runner.text().shown(token));
  }

  Runner runner;
  ConversationOptions defaults;  // For what a request leaves out. Its limit caps a request's.
  std::optional<std::string> alias;
  std::optional<std::string> bos_token;
  std::optional<std::string> eos_token;
};

}  // namespace moerun::server
