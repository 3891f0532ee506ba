// What a checkpoint says of its text: its tokens, its chat template, and how it samples and stops.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runner/generation_config.h"
#include "runner/setup.h"
#include "text/chat_format.h"
#include "text/tokenizer.h"

namespace moerun {

// A synthetic model of NAME.json gets NAME.tokenizer.json, or else one of plain bytes.
Tokenizer load_tokenizer(const Setup& setup);

struct ModelText {
  // `chat_template` is a file that replaces the model's, and must be usable.
  ModelText(const Setup& setup, const std::optional<std::string>& chat_template);

  // The checkpoint's rule under the user's choices. Unless they have a seed, each call draws one.
  [[nodiscard]] SamplingRule sampling(const SamplingOptions& options) const;

  // Where a later prompt may part from this one and still reuse all before it: at the end of a
  // message, or at any token of the assistant's header, which is no secret.
  [[nodiscard]] std::vector<int> branch_points(const ChatPrompt& prompt) const;

  // The token whose text stands for this one. A synthetic model has text for few of its tokens, so
  // the others show as letters, and a client sees a stream as busy as a real model's.
  [[nodiscard]] TokenId shown(TokenId token) const {
    return is_synthetic && tokenizer.bytes_of(token).empty() ? 'a' + token % 26 : token;
  }

  bool is_synthetic;
  Tokenizer tokenizer;
  GenerationConfig config;
  std::optional<ChatFormat> chat;  // A base model has none, and still continues a text.
  std::string why_no_chat;
  std::vector<TokenId> header;  // What the template writes after the last message, if known.
};

}  // namespace moerun
