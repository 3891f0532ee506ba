#pragma once

#include <optional>
#include <string>
#include <utility>

#include "runner/model_text.h"

namespace moerun::server {

// All that reading requests and writing replies need of a model. Any thread may read it.
struct ServedModel : ModelText {
  explicit ServedModel(ModelText text) : ModelText(std::move(text)) {}

  // The token whose text stands for this one. A synthetic model has text for few of its tokens, so
  // the others show as letters, and a client sees a stream as busy as a real model's.
  [[nodiscard]] TokenId shown(TokenId token) const {
    return is_synthetic && tokenizer.bytes_of(token).empty() ? 'a' + token % 26 : token;
  }

  std::string name;
  bool is_synthetic = false;
  int vocab_size = 0;
  int context = 0;
  int parallel = 0;
  int pages = 0;  // Of the cache.
  std::optional<std::string> bos_token;
  std::optional<std::string> eos_token;
  ConversationOptions defaults;  // For what a request leaves out.
};

}  // namespace moerun::server
