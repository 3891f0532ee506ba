#include "text/chat/messages.h"

#include <array>

#include "base/fail.h"
#include "text/json_field.h"

namespace moerun::chat {
namespace {

// Each role's own name comes first, in the order of Role.
constexpr std::array<std::pair<std::string_view, Role>, 5> kRoles{{
    {"system", Role::system},
    {"user", Role::user},
    {"assistant", Role::assistant},
    {"tool", Role::tool},
    {"developer", Role::system},
}};

// A value, with its place in the request for errors.
struct Place {
  const Json& value;
  std::string path;

  Place operator[](const std::string& name) const {
    if (!value.is_object()) {
      reject("an object");
    }
    return {field(value, name), fmt::format("{}.{}", path, name)};
  }

  // None for a null.
  [[nodiscard]] std::vector<Place> items() const {
    if (!value.is_array() && !value.is_null()) {
      reject("a list");
    }
    std::vector<Place> places;
    for (const Json& item : value) {
      places.push_back({item, fmt::format("{}[{}]", path, places.size())});
    }
    return places;
  }

  // Empty for a null.
  [[nodiscard]] std::string text() const {
    if (!value.is_string() && !value.is_null()) {
      reject("a string");
    }
    return value.is_null() ? "" : value.get<std::string>();
  }

  [[nodiscard]] std::string name() const {
    if (text().empty()) {
      reject("a string that is not empty");
    }
    return text();
  }

  [[noreturn]] void reject(std::string_view expected) const {
    fail("'{}' must be {}", path, expected);
  }
};

Role read_role(const Place& role) {
  for (const auto& [name, meaning] : kRoles) {
    if (role.value == name) {
      return meaning;
    }
  }
  role.reject("system, developer, user, assistant or tool");
}

std::string read_part(const Place& part) {
  if (part.value.is_string()) {
    return part.text();
  }
  const std::string type = part["type"].name();
  if (type == "text" || type == "refusal") {
    return part[type].text();
  }
  const bool is_image = type.find("image") != type.npos;
  return fmt::format("[{} was left out: this model reads only text]",
                     is_image ? "An image" : "An attachment");
}

std::string read_content(const Place& content) {
  if (content.value.is_string()) {
    return content.text();
  }
  if (!content.value.is_array() && !content.value.is_null()) {
    content.reject("a string or a list of parts");
  }
  std::string text;
  for (const Place& part : content.items()) {
    text += text.empty() ? "" : "\n";
    text += read_part(part);
  }
  return text;
}

Json read_arguments(const Place& arguments) {
  Json value = arguments.value;
  if (value.is_string()) {
    const std::string text = arguments.text();
    value = text.empty() ? Json() : parse_json(text, fmt::format("'{}'", arguments.path));
  }
  if (!value.is_object() && !value.is_null()) {
    arguments.reject("a JSON object");
  }
  return value.is_null() ? Json::object() : value;
}

Call read_call(const Place& place) {
  Call call;
  call.id = place["id"].text();
  call.name = place["function"]["name"].name();
  call.arguments = read_arguments(place["function"]["arguments"]);
  return call;
}

Message read_message(const Place& place) {
  Message message;
  message.role = read_role(place["role"]);
  message.content = read_content(place["content"]);
  message.name = place["name"].text();
  if (message.role == Role::tool) {
    message.call_id = place["tool_call_id"].text();
  }
  if (message.role == Role::assistant) {
    for (const char* name : kReasoningFields) {
      if (message.reasoning.empty()) {
        message.reasoning = place[name].text();
      }
    }
    for (const Place& call : place["tool_calls"].items()) {
      message.calls.push_back(read_call(call));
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

std::vector<Message> read_messages(const Json& messages) {
  const Place list{messages, "messages"};
  std::vector<Message> read;
  for (const Place& message : list.items()) {
    read.push_back(read_message(message));
  }
  if (read.empty()) {
    list.reject("a list that is not empty");
  }
  return read;
}

void check_tools(const Json& tools) {
  for (const Place& tool : Place{tools, "tools"}.items()) {
    if (const std::string type = tool["type"].text(); !type.empty() && type != "function") {
      tool["type"].reject("\"function\"");
    }
    const Place function = tool["function"];
    std::ignore = function["name"].name();
    std::ignore = function["description"].text();
    if (const Place schema = function["parameters"];
        !schema.value.is_object() && !schema.value.is_null()) {
      schema.reject("an object");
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
