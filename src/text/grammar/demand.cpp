#include "text/grammar/demand.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

namespace moerun {
namespace {

const std::string& kind_of(const Field& choice) {
  return (choice.is_text() ? choice : choice["type"]).text();
}

// A chat completion wraps what the other APIs have in the object itself.
Field unwrapped(const Field& object, std::string_view wrapper) {
  return object[wrapper] ? object[wrapper] : object;
}

std::string offered_name(const Field& choice, const std::vector<ReplyDemand::Tool>& tools) {
  const Field name = unwrapped(choice, "function")["name"];
  const std::string space = choice["namespace"].text_or("");
  std::string whole = space.empty() ? name.text() : space + "__" + name.text();
  if (std::ranges::count(tools, whole, &ReplyDemand::Tool::name) == 0) {
    name.reject("names no tool of the request");
  }
  return whole;
}

}  // namespace

bool allows_tools(const Field& tool_choice) {
  return !tool_choice || kind_of(tool_choice) != "none";
}

bool ReplyDemand::binds_content() const {
  return answer || forces_call || restricts_tools || std::ranges::any_of(tools, &Tool::is_strict);
}

void ReplyDemand::set_answer(Answer given) {
  if (answer) {
    given.source.reject("cannot be obeyed: the request has another form for the answer");
  }
  answer = std::move(given);
}

void ReplyDemand::read_format(const Field& format, bool is_strict) {
  static const Json any_object = {{"type", "object"}};
  const std::string type = format["type"].text_or(format["schema"] ? "json_schema" : "text");
  if (type == "json_schema" || (type == "json_object" && format["schema"])) {
    const Field named = unwrapped(format, "json_schema");
    set_answer({Form::schema, named["schema"].required(), named["strict"].flag_or(is_strict)});
  } else if (type == "json_object") {
    set_answer({Form::schema, Field(any_object, format.path())});
  } else if (type != "text") {
    format["type"].must_be("text, json_object or json_schema");
  }
}

void ReplyDemand::read_functions(const Field& functions) {
  for (const Field& tool : functions.items()) {
    const Field function = tool["function"];
    tools.push_back(
        {function["name"].text(), function["parameters"], function["strict"].flag_or(false)});
  }
}

void ReplyDemand::read_tool_choice(const Field& choice) {
  std::string kind = choice ? kind_of(choice) : "auto";
  std::optional<std::set<std::string>> names;
  if (kind == "allowed_tools" && !choice.is_text()) {
    const Field allowed = unwrapped(choice, "allowed_tools");
    kind = allowed["mode"].text_or("auto");
    names.emplace();
    for (const Field& tool : allowed["tools"].items()) {
      names->insert(offered_name(tool, tools));
    }
  } else if (!choice.is_text() && (kind == "function" || kind == "tool" || kind == "custom")) {
    kind = "required";
    names = {offered_name(choice, tools)};
    allows_one_call = true;
  }
  if (kind == "none") {
    restricts_tools = !std::exchange(tools, {}).empty();
  } else if (kind == "required" || kind == "any") {
    forces_call = true;
  } else if (kind != "auto") {
    choice.must_be("auto, none, required, any, a tool to call, or the tools to allow");
  }
  if (names) {
    restricts_tools =
        std::erase_if(tools, [&](auto& tool) { return !names->contains(tool.name); }) > 0;
  }
  if (forces_call && tools.empty()) {
    choice.reject("forces a call, but there is no tool that the model can call");
  }
}

}  // namespace moerun
