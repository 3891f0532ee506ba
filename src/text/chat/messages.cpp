#include "text/chat/messages.h"

#include <fmt/core.h>

#include <array>
#include <nlohmann/json.hpp>

#include "base/json_field.h"

namespace moerun::chat {
namespace {

// Each role's own name comes first, in the order of Role.
constexpr std::array<std::pair<std::string_view, Role>, 6> kRoles{{
    {"system", Role::system},
    {"user", Role::user},
    {"assistant", Role::assistant},
    {"tool", Role::tool},
    {"developer", Role::system},
    {"function", Role::tool},
}};

const std::string& read_name(const Field& name) {
  if (!name || name.text().empty()) {
    name.reject("must be a string that is not empty");
  }
  return name.text();
}

Role read_role(const Field& role) {
  for (const auto& [name, meaning] : kRoles) {
    if (role.json() == name) {
      return meaning;
    }
  }
  role.reject("must be system, developer, user, assistant or tool");
}

std::string read_part(const Field& part) {
  if (part.is_text()) {
    return part.text();
  }
  const std::string& type = read_name(part["type"]);
  if (type == "text" || type == "refusal") {
    return part[type].text_or("");
  }
  if (type == "input_text" || type == "output_text") {
    return part["text"].text_or("");
  }
  const bool is_image = type.find("image") != type.npos;
  return fmt::format("[{} was left out: this model reads only text]",
                     is_image ? "An image" : "An attachment");
}

std::string read_content(const Field& content) {
  if (content.is_text()) {
    return content.text();
  }
  if (content && !content.is_list()) {
    content.reject("must be a string or a list of parts");
  }
  std::string text;
  for (const Field& part : content.items()) {
    text += text.empty() ? "" : "\n";
    text += read_part(part);
  }
  return text;
}

// Text that is no object, as when a server cut the call off, becomes the one argument.
Json parse_arguments(const std::string& text) {
  try {
    Json value = text.empty() ? Json() : parse_json(text, "the arguments");
    if (value.is_string()) {  // Encoded twice.
      value = parse_json(value.get_ref<const std::string&>(), "the arguments");
    }
    if (value.is_object() || value.is_null()) {
      return value.is_null() ? Json::object() : value;
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): as for any other value.
  }
  return {{"invalid_arguments", text}};
}

Call read_function(const Field& function) {
  const Field arguments = function["arguments"];
  Call call;
  call.name = function["name"].text();
  if (!arguments || arguments.is_text()) {
    call.arguments = parse_arguments(arguments.text_or(""));
  } else if (arguments.json().is_object()) {
    call.arguments = arguments.json();
  } else {
    arguments.must_be("a JSON object");
  }
  return call;
}

Call read_call(const Field& place) {
  Call call;
  if (const Field custom = place["custom"]) {
    call.name = custom["name"].text();
    call.arguments["input"] = custom["input"].text_or("");
  } else {
    call = read_function(place["function"]);
  }
  call.id = place["id"].text_or("");
  return call;
}

Message read_message(const Field& place) {
  Message message;
  message.role = read_role(place["role"]);
  message.content = read_content(place["content"]);
  message.name = place["name"].text_or("");
  if (message.role == Role::tool) {
    message.call_id = place["tool_call_id"].text_or("");
  }
  if (message.role == Role::assistant) {
    for (const char* name : kReasoningFields) {
      if (message.reasoning.empty()) {
        message.reasoning = place[name].text_or("");
      }
    }
    for (const Field& call : place["tool_calls"].items()) {
      message.calls.push_back(read_call(call));
    }
    if (const Field function = place["function_call"]; function && message.calls.empty()) {
      message.calls.push_back(read_function(function));
    }
    if (message.content.empty()) {
      message.content = place["refusal"].text_or("");
    }
  }
  return message;
}

void set_if_any(Json& object, const char* name, const std::string& text) {
  if (!text.empty()) {
    object[name] = text;
  }
}

}  // namespace

Messages read_messages(const Json& messages) {
  const Field list(messages, "messages");
  Messages read;
  for (const Field& message : list.items()) {
    read.push_back(read_message(message));
  }
  if (read.empty()) {
    list.reject("must be a list that is not empty");
  }
  return read;
}

void check_tools(const Json& tools) {
  for (const Field& tool : Field(tools, "tools").items()) {
    if (const std::string type = tool["type"].text_or(""); !type.empty() && type != "function") {
      tool["type"].reject("must be \"function\"");
    }
    const Field function = tool["function"];
    read_name(function["name"]);
    std::ignore = function["description"].text_or("");
    if (const Field schema = function["parameters"]; schema && !schema.json().is_object()) {
      schema.reject("must be an object");
    }
  }
}

Json to_json(const Message& message) {
  Json json;
  json["role"] = kRoles.at(static_cast<int>(message.role)).first;
  json["content"] = message.content;
  set_if_any(json, "name", message.name);
  set_if_any(json, "reasoning_content", message.reasoning);
  set_if_any(json, "tool_call_id", message.call_id);
  for (const Call& call : message.calls) {
    Json& entry = json["tool_calls"].emplace_back();
    set_if_any(entry, "id", call.id);
    entry["type"] = "function";
    entry["function"]["name"] = call.name;
    entry["function"]["arguments"] = call.arguments;
  }
  return json;
}

}  // namespace moerun::chat
