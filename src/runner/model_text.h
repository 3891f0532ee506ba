// What a checkpoint says of its text: its tokens, its chat template, and how it samples and stops.
#pragma once

#include <optional>
#include <string>

#include "runner/generation_config.h"
#include "runner/setup.h"
#include "text/chat_format.h"
#include "text/tokenizer.h"

namespace moerun {

// A synthetic model gets one of plain bytes.
Tokenizer load_tokenizer(const Setup& setup);

struct ModelText {
  // `chat_template` is a file that replaces the model's, and must be usable.
  ModelText(const Setup& setup, const std::optional<std::string>& chat_template);

  // The checkpoint's rule under the user's choices. Unless they have a seed, each call draws one.
  [[nodiscard]] SamplingRule sampling(const SamplingOptions& options) const;

  Tokenizer tokenizer;
  GenerationConfig config;
  std::optional<ChatFormat> chat;  // A base model has none, and still continues a text.
  std::string why_no_chat;
};

}  // namespace moerun
