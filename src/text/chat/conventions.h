#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "text/chat/effort.h"
#include "text/chat/renderer.h"
#include "text/markup.h"

namespace moerun::chat {

// Where the content of a message with calls must go, to be seen before their results.
enum class BesideCalls : std::uint8_t {
  content,
  reasoning,  // Which the template shows only until the turn is over.
  own_message,
};

// What a model's template accepts, and how the model replies. The family's name plays no part, so
// fine-tunes and replaced templates are covered.
struct Conventions {
  Markup markup = Markup::none;
  bool may_think = false;
  bool takes_tools = false;
  bool takes_system = false;
  bool needs_last_user_for_system = false;
  bool takes_repeated_roles = false;
  bool needs_first_user = false;
  bool needs_some_user = false;
  bool takes_results = false;
  bool takes_lone_results = false;  // Those that answer no call.
  int calls_per_message = 0;        // That the template shows: 0, 1, or 2 for any number.
  BesideCalls beside_calls = BesideCalls::content;
  bool user_ends_reasoning = false;     // A user's message hides the reasoning before it.
  bool cuts_at_reasoning_tags = false;  // In an assistant's content.
  EffortScale efforts;
  std::vector<TokenId> stop_tokens;
};

// Looks for tags in the template's source and the vocabulary, and tries the template on small
// conversations.
Conventions find_conventions(const std::string& source, Renderer& renderer);

}  // namespace moerun::chat
