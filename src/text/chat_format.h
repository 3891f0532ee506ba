// From a chat request, as clients send it, to the prompt for a model.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/files.h"
#include "text/chat_template.h"
#include "text/reply_parser.h"
#include "text/tokenizer.h"

namespace moerun {

struct ReplyGrammar;

struct ChatPrompt {
  std::vector<TokenId> tokens;
  // The lengths of the prefixes that later prompts are likely to share, where recurrent state is
  // worth a snapshot: after the system message and tools, after the last user message, and before
  // the assistant's header. They rise, and each is above 0 and below the prompt's length.
  std::vector<int> snapshots;
  // Those, and every other place where a message ends. A later turn of the conversation shares the
  // prompt up to one of them, and parts from it in the next message. They rise, within the same
  // bounds.
  std::vector<int> message_ends;
  std::vector<TokenId> stop_tokens;             // Besides those of generation_config.json.
  ReplyFormat reply;                            // For its ReplyParser.
  std::shared_ptr<const ReplyGrammar> grammar;  // If the reply is constrained.
};

// A chat template with its tokenizer, and what they show of the model's conventions. Cheap to copy,
// and safe to share among threads.
class ChatFormat {
 public:
  // Takes the template from `file`, or else from the checkpoint. A synthetic model has an empty
  // one, and gets a plain template of our own. Throws an Error if there is no template, as for
  // a base model, or if it does not parse.
  static ChatFormat load(const Checkpoint& checkpoint, Tokenizer tokenizer,
                         const std::optional<std::filesystem::path>& file = std::nullopt);

  // Reads these fields of an OpenAI chat request, where null means absent, and ignores the rest:
  //
  //   messages              role: system, developer, user, assistant or tool
  //                         content: a string, or a list of parts. {"type": "text", "text"} is
  //                           text; a part of another type, such as an image, becomes a note
  //                         reasoning_content
  //                         tool_call_id: without one, a result answers the next open call, if any
  //                         tool_calls: [{"id", "function": {"name", "arguments"}}], whose
  //                           arguments are an object, or its JSON as a string
  //   tools                 [{"type": "function", "function": {"name", "description",
  //                           "parameters"}}]; empty means absent
  //   reasoning_effort      "none" turns thinking off; minimal, low, medium, high, xhigh or max
  //   chat_template_kwargs  variables for the template; `enable_thinking` turns thinking on or off
  //   continue_final_message  true ends the prompt inside the last message, which must be the
  //                         assistant's and have no calls: after its content or, if it has
  //                         none, after its reasoning
  //
  // Throws an Error that names the field for bad input, for tools if the model has no way to call
  // them, and with the template's message if that rejects the conversation.
  [[nodiscard]] ChatPrompt prompt(const Json& request) const;

  // Those of each prompt.
  [[nodiscard]] const std::vector<TokenId>& stop_tokens() const;

  // The template's source.
  [[nodiscard]] const std::string& source() const;

 private:
  struct Parts;
  explicit ChatFormat(std::shared_ptr<const Parts> parts) : parts_(std::move(parts)) {}
  std::shared_ptr<const Parts> parts_;
};

}  // namespace moerun
