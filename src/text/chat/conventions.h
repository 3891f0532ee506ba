#pragma once

#include <optional>
#include <string>
#include <vector>

#include "text/chat_template.h"
#include "text/reply_parser.h"

namespace moerun::chat {

// What a model's template accepts, and how the model replies. The family's name plays no part, so
// fine-tunes and replaced templates are covered.
struct Conventions {
  Markup markup = Markup::none;
  bool may_think = false;
  bool takes_tools = false;
  bool takes_system = false;
  bool takes_repeated_roles = false;
  int calls_per_message = 0;  // That the template shows: 0, 1, or 2 for any number.
  std::vector<TokenId> stop_tokens;
};

// Looks for tags in the template and the vocabulary, and tries the template on small conversations.
Conventions find_conventions(const ChatTemplate& chat_template, const Tokenizer& tokenizer);

// Empty if the template rejects the request.
std::string try_render(const ChatTemplate& chat_template, const Json& request,
                       std::int64_t max_steps = jinja::kMaxSteps);

}  // namespace moerun::chat
