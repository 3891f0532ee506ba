#include "text/chat/normalize.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "base/json_field.h"
#include "text/chat/messages.h"

namespace moerun::chat {
namespace {

using Messages = std::vector<Message>;

void add_paragraph(std::string& text, const std::string& more) {
  text += text.empty() || more.empty() ? "" : "\n\n";
  text += more;
}

bool is_input(const Message& message) {
  return message.role == Role::user || message.role == Role::tool;
}

// Leaves at most one system message, which is first. A later one joins the text next to it: moved
// to the front, it would change the prompt's start and with it every cached token.
Messages fold_system_messages(Messages messages, bool takes_system) {
  Messages folded;
  std::string waiting;  // For the next message.
  const auto settle = [&] {
    if (!waiting.empty()) {
      folded.emplace_back().content = std::exchange(waiting, "");
    }
  };
  for (Message& message : messages) {
    if (message.role != Role::system || (folded.empty() && takes_system)) {
      if (is_input(message) && !waiting.empty()) {
        add_paragraph(waiting, message.content);
        message.content = std::exchange(waiting, "");
      }
      settle();
      folded.push_back(std::move(message));
    } else if (!folded.empty() && folded.back().role != Role::assistant) {
      add_paragraph(folded.back().content, message.content);
    } else {
      add_paragraph(waiting, message.content);
    }
  }
  settle();
  return folded;
}

Messages merge_repeated_roles(Messages messages) {
  Messages merged;
  for (Message& message : messages) {
    if (!merged.empty() && merged.back().role == message.role && message.role != Role::tool &&
        merged.back().calls.empty()) {
      add_paragraph(merged.back().content, message.content);
      merged.back().calls = std::move(message.calls);
    } else {
      merged.push_back(std::move(message));
    }
  }
  return merged;
}

// For each call, the results that answer it: by id, or else by their order.
std::vector<Messages> match_results(const std::vector<Call>& calls, std::span<Message> results) {
  std::multimap<std::string_view, std::size_t> unanswered;
  for (std::size_t index = 0; index < calls.size(); ++index) {
    unanswered.emplace(calls[index].id, index);
  }
  std::vector<Messages> matched(calls.size());
  for (std::size_t order = 0; order < results.size(); ++order) {
    std::size_t index = std::min(order, calls.size() - 1);
    if (const auto [call, end] = unanswered.equal_range(results[order].call_id); call != end) {
      index = call->second;
      unanswered.erase(call);
    }
    matched[index].push_back(std::move(results[order]));
  }
  return matched;
}

// Gives each call a message of its own, with its result right after it.
Messages separate_calls(Messages messages) {
  Messages separated;
  for (auto next = messages.begin(); next != messages.end();) {
    separated.push_back(std::move(*next++));
    std::vector<Call> calls = std::exchange(separated.back().calls, {});
    if (calls.empty()) {
      continue;
    }
    const auto end = std::find_if(
        next, messages.end(), [](const Message& message) { return message.role != Role::tool; });
    std::vector<Messages> results = match_results(calls, {next, end});
    for (std::size_t index = 0; index < calls.size(); ++index) {
      if (index > 0) {
        separated.emplace_back().role = Role::assistant;
      }
      separated.back().calls.push_back(std::move(calls[index]));
      std::ranges::move(results[index], std::back_inserter(separated));
    }
    next = end;
  }
  return separated;
}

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
void write_calls(Json& message, Markup markup) {
  const bool is_python = markup == Markup::tagged_python || markup == Markup::bare;
  const std::string_view between =
      markup == Markup::tagged ? "\n</tool_call>\n<tool_call>\n" : ", ";
  std::string calls;
  for (const Json& call : message["tool_calls"]) {
    calls += calls.empty() ? "" : between;
    calls += is_python ? python_call_text(call["function"]) : literal_text(call["function"], false);
  }
  message.erase("tool_calls");
  auto& content = message["content"].get_ref<std::string&>();
  if (markup == Markup::tagged_python) {
    content = fmt::format("<|tool_call_start|>[{}]<|tool_call_end|>{}", calls, content);
  } else if (markup == Markup::tagged) {
    content += fmt::format("{}<tool_call>\n{}\n</tool_call>", content.empty() ? "" : "\n", calls);
  } else {
    content += fmt::format("{}[{}]", markup == Markup::json_list ? "<|tool_call|>" : "", calls);
  }
}

Json normalize_messages(Messages messages, const Conventions& conventions,
                        const Tokenizer& tokenizer) {
  messages = fold_system_messages(std::move(messages), conventions.takes_system);
  if (!conventions.takes_repeated_roles) {
    messages = merge_repeated_roles(std::move(messages));
  }
  if (conventions.calls_per_message == 1) {
    messages = separate_calls(std::move(messages));
  }
  Json list = Json::array();
  for (Message& message : messages) {
    if (conventions.markup == Markup::harmony && !message.calls.empty()) {
      add_paragraph(message.reasoning, std::exchange(message.content, ""));
    }
    list.push_back(escaped(to_json(message), tokenizer));
    if (conventions.calls_per_message == 0 && !message.calls.empty()) {
      write_calls(list.back(), conventions.markup);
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

// The effort that templates know for each that clients send.
std::string read_effort(const Field& effort) {
  for (const auto& [name, known] : {std::pair("none", "low"),
                                    {"minimal", "low"},
                                    {"low", "low"},
                                    {"medium", "medium"},
                                    {"high", "high"},
                                    {"xhigh", "high"},
                                    {"max", "high"}}) {
    if (effort.json() == name) {
      return known;
    }
  }
  effort.reject("must be none, minimal, low, medium, high, xhigh or max");
}

// What the request sets itself wins over what its reasoning effort implies.
Json template_variables(const Json& request) {
  const Json& given = field(request, "chat_template_kwargs");
  if (!given.is_object() && !given.is_null()) {
    Field(given, "chat_template_kwargs").reject("must be an object");
  }
  Json variables = given.is_null() ? Json::object() : given;
  if (const Json& effort = field(request, "reasoning_effort"); !effort.is_null()) {
    variables.emplace("reasoning_effort", read_effort(Field(effort, "reasoning_effort")));
    variables.emplace("enable_thinking", effort != "none");
  }
  if (field(variables, "enable_thinking") == false) {
    variables.emplace("reasoning_effort", "low");  // gpt-oss always reasons, but can be brief.
  }
  return variables;
}

}  // namespace

Json normalize(const Json& request, const Conventions& conventions, const Tokenizer& tokenizer) {
  Messages messages = read_messages(field(request, "messages"));
  const Json& tools = field(request, "tools");
  check_tools(tools);
  const auto uses_tools = [](const Message& message) {
    return message.role == Role::tool || !message.calls.empty();
  };
  if (!conventions.takes_tools && (!tools.empty() || std::ranges::any_of(messages, uses_tools))) {
    fail("this model's chat template has no format for tool calls, so the request cannot have {}",
         tools.empty() ? "calls or their results in 'messages'" : "'tools'");
  }
  Json normal;
  normal["chat_template_kwargs"] = escaped(template_variables(request), tokenizer);
  if (!tools.empty()) {
    normal["tools"] = escaped(tools, tokenizer);
    if (conventions.markup == Markup::harmony) {
      for (Json& tool : normal["tools"]) {
        adapt_to_harmony(tool["function"]);
      }
    }
  }
  // Last, because adding a key copies the values before it.
  normal["messages"] = normalize_messages(std::move(messages), conventions, tokenizer);
  return normal;
}

}  // namespace moerun::chat
