#pragma once

#include "base/files.h"
#include "text/chat/conventions.h"
#include "text/tokenizer.h"

namespace moerun::chat {

// The request in the form that its template takes with nothing lost: `messages`, `tools` if there
// are any, and `chat_template_kwargs`, with all their text escaped by the tokenizer.
Json normalize(const Json& request, const Conventions& conventions, const Tokenizer& tokenizer);

}  // namespace moerun::chat
