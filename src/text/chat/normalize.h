#pragma once

#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>

#include "text/chat/conventions.h"

namespace moerun::chat {

// The part of the last message that the reply takes up.
enum class Continues : std::uint8_t {
  nothing,
  reasoning,  // The message is left out of the request.
  content,    // It ends with kEndMark.
};

// All of its text is escaped by the tokenizer.
struct Normal {
  Json request = Json::object();  // `messages`, `tools` if there are any, `chat_template_kwargs`.
  Continues continues = Continues::nothing;
  std::string reasoning;  // That is continued.
};

// The request in the form that its template takes with nothing lost.
Normal normalize(const Json& request, const Conventions& conventions, const Renderer& renderer);

}  // namespace moerun::chat
