#include "text/reply/element_reading.h"

#include <algorithm>
#include <utility>

#include "text/reply/literal.h"
#include "text/reply/text_stream.h"

namespace moerun::reply {

bool has_key(const ElementReading::Call& call, std::string_view key) {
  for (const Argument* given = call.arguments.get(); given != nullptr;
       given = given->previous.get()) {
    if (given->parameter != nullptr && given->parameter->key == key) {
      return true;
    }
  }
  return false;
}

bool has_keys(const ElementReading::Call& call, const std::vector<std::string_view>& keys) {
  return std::ranges::all_of(keys, [&](std::string_view key) { return has_key(call, key); });
}

const Parameter& parameter_of(Tool& tool, const std::string& key) {
  const auto [place, is_new] = tool.parameters.try_emplace(key);
  if (is_new) {
    place->second = {key, tool.schema.member(key), tool.schema.declares(key)};
  }
  return place->second;
}

std::shared_ptr<const Argument> with_key(const Argument& last, const Parameter& parameter) {
  auto copy = std::make_shared<Argument>(last);
  if (last.parameter == nullptr) {
    copy->parameter = &parameter;
  } else {
    copy->previous = with_key(*last.previous, parameter);
  }
  return copy;
}

bool may_run_on(const ElementCall& call) {
  const auto takes_text = [&](std::string_view key) {
    return call.tool->schema.member(key).takes(Type::string);
  };
  bool has_text = std::ranges::any_of(call.tool->declared, takes_text);
  for (const Argument* given = call.arguments.get(); given != nullptr;
       given = given->previous.get()) {
    has_text = has_text || given->parameter == nullptr || !given->parameter->is_declared;
  }
  return has_text;
}

bool is_in_last_text(const ElementReading& reading) {
  const ElementReading::Call& call = reading.call;
  return reading.at == Role::value_start && call.tool->is_offered &&
         call.parameter->schema.takes(Type::string) &&
         std::ranges::all_of(call.tool->required, [&](std::string_view key) {
           return key == call.parameter->key || has_key(call, key);
         });
}

ReplyEvent event_of(const ElementCall& call, std::string_view source) {
  Literal arguments{Type::object};
  for (const Argument* given = call.arguments.get(); given != nullptr;
       given = given->previous.get()) {
    // With no quotes, only the schema tells the number 1 from the string "1".
    const Schema& schema = given->parameter->schema;
    const std::string text = unmarked(source.substr(given->begin, given->end - given->begin));
    std::optional<Literal> value = parse_literal(text, 1);
    const bool is_text = !value || (schema.takes(Type::string) &&
                                    (value->type == Type::string || !schema.takes(value->type)));
    arguments.items.push_back(is_text ? Literal{Type::string, text} : std::move(*value));
    arguments.items.back().key = given->parameter->key;
  }
  std::ranges::reverse(arguments.items);
  fit_to_schema(arguments, call.tool->schema);
  return {.kind = ReplyEvent::Kind::tool_call, .text = json_of(arguments), .name = call.tool->name};
}

}  // namespace moerun::reply
