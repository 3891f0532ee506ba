// From the messages and tools that an API has read, in the form that ChatFormat takes, to a prompt.
#pragma once

#include <string>

#include "server/demands.h"

namespace moerun::server {

// What the request says of thinking and of the template, in any API's words. The caller adds the
// messages and the tools. It reserves the memory for reading those.
Json begin_conversation(const ApiRequest& request);

// The prompt, with the server's defaults. It may be longer than the context.
ChatPrompt chat_prompt(const ApiRequest& request, Json conversation);

// Throws an ApiError if the prompt does not fit. `limit_name` is as for `read_options`.
Generation chat_generation(const ApiRequest& request, Json conversation,
                           std::string_view limit_name);

// Pieces of a conversation.
Json text_part(const std::string& text);
Json function_tool(const std::string& name, const std::string& description, const Json& schema);
Json function_call(const std::string& id, const std::string& name, const Json& arguments);
Json tool_message(const std::string& call_id, Json content);

}  // namespace moerun::server
