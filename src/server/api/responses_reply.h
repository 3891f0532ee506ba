#pragma once

#include <map>
#include <memory>
#include <string>

#include "server/reply.h"

namespace moerun::server {

// What a function that the model was offered is to the client.
struct OfferedTool {
  std::string name_space;  // Empty if it is in none.
  std::string name;
  bool is_custom = false;  // It takes a text, offered as the one parameter kCustomInput.
};

using OfferedTools = std::map<std::string, OfferedTool>;  // By the name that the model knows.

constexpr const char* kCustomInput = "input";

// `settings` are the fields of the request that a response repeats.
std::unique_ptr<Reply> make_responses_reply(bool streams, const Json& settings, OfferedTools tools);

}  // namespace moerun::server
