#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "backend/sampling.h"
#include "text/chat_format.h"
#include "text/tokenizer.h"

namespace moerun::server {

// For what a request leaves out.
struct Defaults {
  SamplingRule sampling{};
  bool has_seed = false;  // Or else each request draws its own.
  std::optional<int> max_tokens{};
  std::vector<std::string> stops{};
  std::optional<std::string> system{};
  std::optional<bool> think{};
};

// All that reading requests and writing replies need of a model. Any thread may read it.
struct ServedModel {
  explicit ServedModel(Tokenizer model_tokenizer) : tokenizer(std::move(model_tokenizer)) {}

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
  Tokenizer tokenizer;
  std::vector<TokenId> stop_tokens;
  std::optional<std::string> bos_token;
  std::optional<std::string> eos_token;
  std::optional<ChatFormat> chat;  // A base model has none.
  Defaults defaults;
};

}  // namespace moerun::server
