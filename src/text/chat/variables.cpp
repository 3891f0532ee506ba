#include "text/chat/variables.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/json_field.h"
#include "text/chat/messages.h"

namespace moerun::chat {
namespace {

using jinja::Dict;
using jinja::Value;

Value to_value(const Json& json) {
  switch (json.type()) {
    case Json::value_t::boolean:
      return json.get<bool>();
    case Json::value_t::number_integer:
      return json.get<std::int64_t>();
    case Json::value_t::number_unsigned:
      return json.get<std::uint64_t>();
    case Json::value_t::number_float:
      return json.get<double>();
    case Json::value_t::string:
      return json.get_ref<const std::string&>();
    case Json::value_t::array: {
      jinja::Values elements;
      for (const Json& element : json) {
        elements.push_back(to_value(element));
      }
      return Value::list(std::move(elements));
    }
    case Json::value_t::object: {
      auto dict = std::make_shared<Dict>();
      for (const auto& [key, value] : json.items()) {
        dict->set(key, to_value(value));
      }
      return Value::dict(std::move(dict));
    }
    default:
      return Value::none();
  }
}

// As transformers does, drops null fields and offers reasoning under both names that templates
// read.
Value to_message(const Json& message) {
  std::optional<Value> reasoning;
  for (const char* name : kReasoningFields) {
    if (const Json& text = field(message, name); !reasoning && !text.is_null()) {
      reasoning = to_value(text);
    }
  }
  auto dict = std::make_shared<Dict>();
  if (reasoning) {
    dict->set("thinking", *reasoning);
  }
  for (const auto& [key, value] : message.items()) {
    if (!value.is_null()) {
      dict->set(key, to_value(value));
    }
  }
  if (reasoning) {
    dict->set("reasoning_content", *reasoning);
  }
  return Value::dict(std::move(dict));
}

Value list_of_objects(const Json& list, std::string_view name, Value (*convert)(const Json&)) {
  if (!list.is_array()) {
    fail("the request's '{}' must be a list", name);
  }
  jinja::Values elements;
  for (const Json& element : list) {
    if (!element.is_object()) {
      fail("the request's {}[{}] must be an object", name, elements.size());
    }
    elements.push_back(convert(element));
  }
  return Value::list(std::move(elements));
}

}  // namespace

void add_request(Dict& variables, const Json& request) {
  const Value messages = list_of_objects(field(request, "messages"), "messages", to_message);
  if (messages.length() == 0) {
    fail("the request's 'messages' is empty");
  }
  // Any name will do, since templates know roles of their own. With none, most drop the message.
  for (std::size_t index = 0; index < messages.length(); ++index) {
    if (!field(request["messages"][index], "role").is_string()) {
      fail("the request's messages[{}] needs a 'role', such as \"user\"", index);
    }
  }
  const Json& tools = field(request, "tools");
  variables.set("messages", messages);
  variables.set("tools",
                tools.is_null() ? Value::none() : list_of_objects(tools, "tools", to_value));
  variables.set("documents", Value::none());
  variables.set("add_generation_prompt", true);

  const Json& options = field(request, "chat_template_kwargs");
  if (!options.is_null() && !options.is_object()) {
    fail("the request's 'chat_template_kwargs' must be an object");
  }
  for (const auto& [name, value] : options.items()) {
    if (name == "messages" || name == "tools") {
      fail("'{}' belongs in the request itself, not in its 'chat_template_kwargs'", name);
    }
    variables.set(name, to_value(value));
  }
}

}  // namespace moerun::chat
