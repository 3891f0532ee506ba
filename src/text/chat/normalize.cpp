#include "text/chat/normalize.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "base/json_field.h"
#include "text/chat/history.h"
#include "text/marks.h"
#include "text/reply/text_stream.h"
#include "text/take_prefix.h"

namespace moerun::chat {
namespace {

Json escaped(const Json& value, const Tokenizer& tokenizer) {
  if (value.is_string()) {
    return tokenizer.escape(value.get_ref<const std::string&>());
  }
  if (!value.is_structured()) {
    return value;
  }
  Json copy(value.type());
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (value.is_array()) {
      copy.push_back(escaped(*item, tokenizer));
    } else {  // The keys are known to differ, so none is looked up.
      copy.get_ref<Json::object_t&>().emplace_back(tokenizer.escape(item.key()),
                                                   escaped(*item, tokenizer));
    }
  }
  return copy;
}

// With the spaces that models write.
std::string literal_text(const Json& value, bool is_python) {
  if (is_python && (value.is_boolean() || value.is_null())) {
    return value.is_null() ? "None" : value.get<bool>() ? "True" : "False";
  }
  if (!value.is_structured()) {
    return value.dump();
  }
  std::string items;
  for (auto item = value.begin(); item != value.end(); ++item) {
    items += items.empty() ? "" : ", ";
    items += value.is_object() ? Json(item.key()).dump() + ": " : "";
    items += literal_text(*item, is_python);
  }
  return value.is_object() ? '{' + items + '}' : '[' + items + ']';
}

std::string python_call_text(const Json& function) {
  std::string arguments;
  for (const auto& [key, value] : function["arguments"].items()) {
    arguments += fmt::format("{}{}={}", arguments.empty() ? "" : ", ", key,
                             literal_text(value, /*is_python=*/true));
  }
  return fmt::format("{}({})", function["name"].get<std::string>(), arguments);
}

// For a template that ignores `tool_calls`: puts them in the content, as the model wrote them.
void write_calls(Json& message, Markup markup, const Renderer& renderer) {
  const Syntax& syntax = syntax_of(markup);
  const std::string start = renderer.own(syntax.is_bare ? "" : syntax.block_starts[0]);
  const std::string end = renderer.own(syntax.block_end);
  const bool is_list = syntax.lists_calls || start.empty();
  std::string calls;
  for (const Json& call : message["tool_calls"]) {
    const std::string text = syntax.form == CallForm::python
                                 ? python_call_text(call["function"])
                                 : literal_text(call["function"], /*is_python=*/false);
    calls += calls.empty() ? "" : is_list ? ", " : "\n";
    calls += is_list ? text : fmt::format("{}\n{}\n{}", start, text, end);
  }
  message.erase("tool_calls");
  auto& content = message["content"].get_ref<std::string&>();
  if (markup == Markup::tagged_python) {
    content = fmt::format("{}[{}]{}{}", start, calls, end, content);
  } else if (is_list) {
    content += fmt::format("{}[{}]", start, calls);
  } else {
    content += (content.empty() ? "" : "\n") + calls;
  }
}

// Keeps a template from taking an answer's words about reasoning tags for reasoning, and dropping
// them. Reasoning that opens the content is left to the template.
std::string with_tags_broken(std::string_view content, const Syntax& syntax) {
  const std::size_t first_end = content.find(syntax.reasoning_end);
  const bool opens_with_reasoning =
      first_end != content.npos && reply::trim_start(content).starts_with(syntax.reasoning_start);
  std::string broken(content.substr(0, opens_with_reasoning ? first_end + 1 : 0));
  for (content.remove_prefix(broken.size()); !content.empty(); content.remove_prefix(1)) {
    broken += content.front();
    if (content.starts_with(syntax.reasoning_start) || content.starts_with(syntax.reasoning_end)) {
      broken += kMark;
    }
  }
  return broken;
}

Json to_template_messages(const Messages& messages, const Conventions& conventions,
                          const Renderer& renderer) {
  Json list = Json::array();
  for (const Message& message : messages) {
    Json& json = list.emplace_back(escaped(to_json(message), renderer.tokenizer()));
    if (conventions.cuts_at_reasoning_tags && message.role == Role::assistant) {
      auto& content = json["content"].get_ref<std::string&>();
      content = with_tags_broken(content, syntax_of(conventions.markup));
    }
    if (conventions.calls_per_message == 0 && !message.calls.empty()) {
      write_calls(json, conventions.markup, renderer);
    }
  }
  return list;
}

// gpt-oss's template joins these to strings, and throws if they are anything else.
void adapt_to_harmony(Json& function) {
  if (field(function, "description").is_null()) {
    function["description"] = "";
  }
  if (!field(field(function, "parameters"), "properties").is_object()) {
    return;
  }
  for (Json& schema : function["parameters"]["properties"]) {
    const bool has_choices = schema.contains("enum") || schema.contains("oneOf");
    if (has_choices && schema.contains("default") && !schema["default"].is_string()) {
      schema["default"] = schema["default"].dump();
    }
  }
}

// Decides where the last message is taken up. One with no content yet leaves the list.
void plan_continuation(Messages& messages, const Conventions& conventions, Normal& normal) {
  Message& last = messages.back();
  if (last.role != Role::assistant || !last.calls.empty()) {
    Field(Json(), "continue_final_message")
        .reject("needs a last message that is the assistant's and has no tool calls");
  }
  const Syntax& syntax = syntax_of(conventions.markup);
  std::string_view content = reply::trim_start(last.content);
  const bool opens_reasoning = conventions.may_think &&
                               take_prefix(content, syntax.reasoning_start) &&
                               content.find(syntax.reasoning_end) == content.npos;
  if (!opens_reasoning && !last.content.empty()) {
    normal.continues = Continues::content;
    return;
  }
  take_prefix(content, syntax.reasoning_label);
  if (opens_reasoning || (conventions.may_think && !last.reasoning.empty())) {
    normal.continues = Continues::reasoning;
    normal.reasoning = last.reasoning + std::string(content);
  }
  messages.pop_back();
  if (messages.empty()) {
    messages.emplace_back();
  }
}

}  // namespace

Normal normalize(const Json& request, const Conventions& conventions, const Renderer& renderer) {
  const Tokenizer& tokenizer = renderer.tokenizer();
  Messages messages = read_messages(field(request, "messages"));
  const Json& tools = field(request, "tools");
  check_tools(tools);
  if (!conventions.takes_tools && !tools.empty()) {
    fail(
        "this model's chat template has no format for tool calls, so the request cannot have "
        "'tools'");
  }
  Normal normal;
  if (Field(request)["continue_final_message"].flag_or(false)) {
    plan_continuation(messages, conventions, normal);
  }
  Json variables = escaped(template_variables(request, conventions.efforts), tokenizer);
  if (normal.continues == Continues::content) {
    variables["add_generation_prompt"] = false;
  } else if (normal.continues == Continues::reasoning) {
    variables["enable_thinking"] = true;
    normal.reasoning = tokenizer.escape(normal.reasoning);
  }
  normal.request["chat_template_kwargs"] = std::move(variables);
  if (!tools.empty()) {
    normal.request["tools"] = escaped(tools, tokenizer);
    if (conventions.markup == Markup::harmony) {
      for (Json& tool : normal.request["tools"]) {
        adapt_to_harmony(tool["function"]);
      }
    }
  }
  Json list =
      to_template_messages(fit_history(std::move(messages), conventions), conventions, renderer);
  if (normal.continues == Continues::content) {
    list.back()["content"].get_ref<std::string&>() += kEndMark;
  }
  // Last, because adding a key copies the values before it.
  normal.request["messages"] = std::move(list);
  return normal;
}

}  // namespace moerun::chat
