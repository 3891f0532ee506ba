#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "checkpoint/checkpoint.h"
#include "text/jinja/budget.h"

namespace moerun {

// A checkpoint's Jinja chat template, with the special tokens that it may name.
class ChatTemplate {
 public:
  // Finds the template in any of its usual places, or takes it from `file`. Throws an
  // Error if there is none, or if it does not parse.
  static ChatTemplate load(const Checkpoint& checkpoint,
                           const std::optional<std::filesystem::path>& file = std::nullopt);

  // A template that belongs to no checkpoint, and so has no special tokens to name.
  static ChatTemplate of_source(const std::string& source, const std::string& name);

  // The exact prompt, generation prompt included, for an object with `messages` and perhaps `tools`
  // and `chat_template_kwargs`. If the template rejects them, throws an Error with its message.
  // `message_ends` gains the byte offsets around each message that the template prints in a loop.
  [[nodiscard]] std::string render(const Json& request, std::int64_t max_steps = jinja::kMaxSteps,
                                   std::vector<std::size_t>* message_ends = nullptr) const;

  // With each text and string in its source, and each token that it may name, changed so.
  [[nodiscard]] ChatTemplate rewritten(
      const std::function<std::string(std::string_view)>& rewrite) const;

  // The text of the template that requests with or without tools get. Empty if there is none.
  [[nodiscard]] const std::string& source(bool with_tools) const;

 private:
  struct Parts;
  explicit ChatTemplate(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}
  std::shared_ptr<const Parts> parts_;
};

// The text of a token that the tokenizer's files name, such as "bos_token" or "eos_token".
std::optional<std::string> named_token(const Checkpoint& checkpoint, const std::string& name);

}  // namespace moerun
