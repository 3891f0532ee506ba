#include "text/reply/calls.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/json_field.h"
#include "text/reply/literal_reader.h"
#include "text/reply/text_stream.h"
#include "text/take_prefix.h"

namespace moerun::reply {
namespace {

constexpr std::string_view kParameterStart = "<parameter=";
constexpr std::string_view kParameterEnd = "</parameter>";

std::optional<std::string> parse_literal(std::string_view text) {
  try {
    LiteralReader reader(text);
    std::string json = reader.value();
    reader.expect_end();
    return json;
  } catch (const Error&) {
    return std::nullopt;
  }
}

ReplyEvent make_call(std::string_view name, std::optional<std::string> arguments) {
  if (name.empty() || !arguments) {
    fail("not a call");
  }
  ReplyEvent call;
  call.kind = ReplyEvent::Kind::tool_call;
  call.text = std::move(*arguments);
  call.name = name;
  return call;
}

void add_member(std::string& members, std::string_view key, const std::string& json) {
  members += fmt::format("{}{}:{}", members.empty() ? "" : ",", quote(key), json);
}

ReplyEvent read_json_call(LiteralReader& reader) {
  std::string name;
  std::optional<std::string> arguments = "{}";
  reader.expect('{');
  reader.items_until('}', [&] {
    const std::string key = reader.string();
    reader.expect(':');
    if (key == "name") {
      name = reader.string();
    } else if (key == "arguments" || key == "parameters") {
      const std::string text = reader.peek() == '"' ? reader.string() : reader.value();
      arguments = parse_arguments(text == "null" ? "{}" : text);
    } else if (key == "type" || key == "id") {
      reader.value();
    } else {
      fail("a call has no such field");  // It may be an argument, which must not be lost.
    }
  });
  return make_call(name, std::move(arguments));
}

ReplyEvent read_python_call(LiteralReader& reader) {
  const std::string_view name = reader.word();
  std::string members;
  reader.expect('(');
  reader.items_until(')', [&] {
    const std::string_view key = reader.word();
    reader.expect('=');
    add_member(members, key, reader.value());
  });
  return make_call(name, '{' + members + '}');
}

// The JSON Schema type of a value in JSON, where any number is a "number".
std::string_view type_of(std::string_view json) {
  switch (json.front()) {
    case '"':
      return "string";
    case '{':
      return "object";
    case '[':
      return "array";
    case 't':
    case 'f':
      return "boolean";
    case 'n':
      return "null";
    default:
      return "number";
  }
}

bool names_type(const Json& schema, std::string_view type) {
  const auto any = [&](const char* key, const auto& matches) {
    const Json& items = field(schema, key);  // A lone value iterates as itself.
    return std::any_of(items.begin(), items.end(), matches);
  };
  const auto is_type = [&](const Json& name) {
    return name == type || (name == "integer" && type == "number");
  };
  const auto has_type = [&](const Json& value) { return value.type_name() == type; };
  const auto branch_names_type = [&](const Json& branch) { return names_type(branch, type); };
  return any("type", is_type) || any("enum", has_type) || any("const", has_type) ||
         any("anyOf", branch_names_type) || any("oneOf", branch_names_type) ||
         any("allOf", branch_names_type);
}

// A parameter's text has no quotes, so only its schema tells the number 1 from the string "1".
std::string typed_value(std::string_view text, const Json& schema) {
  const std::optional<std::string> literal = parse_literal(text);
  const bool is_text = !literal || type_of(*literal) == "string" ||
                       (names_type(schema, "string") && !names_type(schema, type_of(*literal)));
  return is_text ? quote(text) : *literal;
}

// Takes "<start>name>" and gives the name.
std::string take_named_tag(std::string_view& text, std::string_view start) {
  const std::size_t end = take_prefix(text, start) ? text.find_first_of(">\n") : text.npos;
  if (end == text.npos || text[end] != '>') {
    fail("expected {}", start);
  }
  const std::string_view name = trim_start(trim_end(text.substr(0, end)));
  text.remove_prefix(end + 1);
  return std::string(name);
}

// A value may hold the closing tag, which counts only before another parameter or the end.
std::string_view take_parameter_value(std::string_view& text) {
  for (std::size_t end = text.find(kParameterEnd); end != text.npos;
       end = text.find(kParameterEnd, end + 1)) {
    const std::string_view rest = trim_start(text.substr(end + kParameterEnd.size()));
    if (rest == kFunctionEnd || rest.starts_with(kParameterStart)) {
      std::string_view value = std::exchange(text, rest).substr(0, end);
      take_prefix(value, "\n");
      return value.substr(0, value.size() - (value.ends_with('\n') ? 1 : 0));
    }
  }
  fail("expected {}", kParameterEnd);
}

ReplyEvent read_xml_call(std::string_view text, const Json& tools) {
  const std::string name = take_named_tag(text, kFunctionStart);
  const Json& properties = field(field(tools, name), "properties");
  std::string members;
  for (text = trim_start(text); text != kFunctionEnd;) {
    const std::string key = take_named_tag(text, kParameterStart);
    add_member(members, key, typed_value(take_parameter_value(text), field(properties, key)));
  }
  return make_call(name, '{' + members + '}');
}

}  // namespace

std::vector<ReplyEvent> parse_calls(std::string_view text, const Json& tools) {
  text = trim_start(trim_end(text));
  std::vector<ReplyEvent> calls;
  try {
    if (text.starts_with(kFunctionStart)) {
      calls.push_back(read_xml_call(text, tools));
      return calls;
    }
    LiteralReader reader(text);
    if (reader.take('[')) {
      reader.items_until(']', [&] {
        calls.push_back(reader.peek() == '{' ? read_json_call(reader) : read_python_call(reader));
      });
    } else {
      calls.push_back(read_json_call(reader));
    }
    reader.expect_end();
  } catch (const Error&) {
    calls.clear();
  }
  return calls;
}

std::optional<std::string> parse_arguments(std::string_view text) {
  return trim_start(text).starts_with('{') ? parse_literal(text) : std::nullopt;
}

std::vector<std::string> tool_names(const Json& tools) {
  std::vector<std::string> names;
  for (const auto& [name, schema] : tools.items()) {
    names.push_back(name);
  }
  return names;
}

}  // namespace moerun::reply
