// The messages of a chat request, checked and in one form.
#pragma once

#include <array>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "base/files.h"

namespace moerun::chat {

// Where clients put an assistant's reasoning. The first that a message has counts.
inline constexpr std::array kReasoningFields{"reasoning_content", "thinking", "reasoning"};

enum class Role : std::uint8_t { system, user, assistant, tool };

struct Call {
  std::string id;
  std::string name;
  Json arguments;  // An object.
};

// An empty string is an absent field.
struct Message {
  Role role = Role::user;
  std::string content;
  std::string name;
  std::string reasoning;
  std::vector<Call> calls;
  std::string call_id;  // Of the call that a tool's message answers.
};

using Messages = std::vector<Message>;

// These take the request's field, and throw an Error that names the part at fault.
Messages read_messages(const Json& messages);
void check_tools(const Json& tools);

// As templates expect it.
Json to_json(const Message& message);

}  // namespace moerun::chat
