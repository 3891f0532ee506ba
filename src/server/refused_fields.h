// The fields that would change an answer, as OpenAI, Anthropic, vLLM or llama.cpp documents them,
// and that this server does not obey.
#pragma once

#include <cstdint>

#include "base/json_field.h"

namespace moerun::server {

enum class Api : std::uint8_t { chat, completions, responses, messages, tokenizer };

// Throws a FieldError for the first such field that asks for something. One that is empty does not,
// and nor does one whose value is what the server does anyway.
void refuse_fields(const Field& object, Api api);

// The ends of complaints.
constexpr std::string_view kStateless =
    "is not supported: nothing is stored, so send the whole input";
constexpr std::string_view kClientTool =
    "is not supported: describe a tool that the client runs as a function with a schema";

}  // namespace moerun::server
