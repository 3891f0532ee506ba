#include "server/conversation.h"

#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

namespace moerun::server {
namespace {

bool has_role(const Json& message, const char* role) {
  return field(message, "role") == role;
}

bool is_system(const Json& message) {
  return has_role(message, "system") || has_role(message, "developer");
}

// Of a message's content. ChatFormat writes a note in its place.
bool is_attachment(const Json& part) {
  const Json& type = field(part, "type");
  return type.is_string() && type != "text" && type != "refusal";
}

// As everywhere else, null means absent.
Json read_variables(const Field& variables) {
  Json given = Json::object();
  if (variables && !variables.json().is_object()) {
    variables.must_be("an object");
  }
  for (const auto& [name, value] : variables.json().items()) {
    if (!value.is_null()) {
      given[name] = value;
    }
  }
  return given;
}

void read_thinking(const Field& body, Json& conversation) {
  for (const Field& effort :
       {body["reasoning_effort"], body["reasoning"]["effort"], body["output_config"]["effort"]}) {
    if (effort) {
      conversation["reasoning_effort"] = effort.json();
    }
  }
  Json& variables = conversation["chat_template_kwargs"];
  if (const Field thinks = body["enable_thinking"]) {
    variables.emplace("enable_thinking", thinks.flag());
  }
  if (const Field thinking = body["thinking"]) {
    const std::string& type = thinking["type"].text();
    if (type == "disabled") {
      conversation["reasoning_effort"] = "none";
    } else if (type == "enabled" || type == "adaptive") {
      variables.emplace("enable_thinking", true);
    } else {
      thinking["type"].must_be("enabled, adaptive or disabled");
    }
  }
}

// The answer would be made up. In a history or a tool's result, a note must do.
void refuse_last_attachment(const Json& messages) {
  const auto last = std::find_if_not(messages.rbegin(), messages.rend(), is_system);
  if (last == messages.rend() || !has_role(*last, "user")) {
    return;
  }
  if (const Json& content = field(*last, "content");
      content.is_array() && std::ranges::any_of(content, is_attachment)) {
    throw ApiError(400,
                   "this model reads only text, but the last message has an image, audio or "
                   "another file that is not text",
                   "messages");
  }
}

// Their data would count as text.
void empty_attachments(Json& messages) {
  for (Json& message : messages) {
    if (!field(message, "content").is_array()) {
      continue;
    }
    for (Json& part : message["content"]) {
      if (is_attachment(part)) {
        part = Json{{"type", field(part, "type")}};
      }
    }
  }
}

// No template has a variable for it, so the model is told in words.
void add_verbosity(const ApiRequest& request, Json& messages) {
  const Field& body = request.body;
  const Field verbosity = body["verbosity"] ? body["verbosity"] : body["text"]["verbosity"];
  const std::string level = verbosity.text_or("medium");
  if (level == "medium" || messages.empty()) {
    return;
  }
  if (level != "low" && level != "high") {
    verbosity.must_be("low, medium or high");
  }
  std::string text = level == "low" ? "Keep your answers short." : "Answer in full detail.";
  if (const auto& own = request.model.defaults.system;
      own && std::ranges::none_of(messages, is_system)) {
    text = *own + "\n\n" + text;
  }
  messages.insert(std::ranges::find_if_not(messages, is_system),
                  Json{{"role", "system"}, {"content", text}});
}

void add_strings(const Json& value, std::vector<std::string_view>& texts) {
  if (value.is_string()) {
    texts.emplace_back(value.get_ref<const std::string&>());
  } else if (value.is_structured()) {
    for (const Json& part : value) {
      add_strings(part, texts);
    }
  }
}

// Those that every template shows, which past reasoning is not.
std::vector<std::string_view> shown_texts(const Json& conversation) {
  std::vector<std::string_view> texts;
  add_strings(field(conversation, "tools"), texts);
  for (const Json& message : field(conversation, "messages")) {
    add_strings(field(message, "content"), texts);
    add_strings(field(message, "tool_calls"), texts);
  }
  return texts;
}

void prepare(const ApiRequest& request, Json& conversation) {
  if (!request.model.runner.text().chat) {
    throw ApiError(400,
                   "this model has no usable chat template: use /v1/completions, or start the "
                   "server with --chat-template");
  }
  if (Json& messages = conversation["messages"]; messages.is_array()) {
    refuse_last_attachment(messages);
    empty_attachments(messages);
    add_verbosity(request, messages);
  }
  const Field header = request.body["add_generation_prompt"];
  if (!header.flag_or(true) && field(conversation, "continue_final_message") != true) {
    header.reject("can be false only where the last message is continued");
  }
}

ChatPrompt render(const ApiRequest& request, Json conversation) {
  for (const Json& message : field(conversation, "messages")) {
    for (const Json& call : field(message, "tool_calls")) {
      if (const Json& arguments = field(field(call, "function"), "arguments");
          arguments.is_string()) {
        request.need(memory_to_parse(arguments.get_ref<const std::string&>()));
      }
    }
  }
  request.need(memory_to_tokenize(text_bytes_in(conversation)));
  return request.model.runner.chat_prompt(std::move(conversation), request.model.defaults);
}

}  // namespace

Json begin_conversation(const ApiRequest& request) {
  const Field& body = request.body;
  for (const char* name : {"messages", "input", "system", "tools", "chat_template_kwargs",
                           "context_management", "include"}) {
    request.need(memory_to_read(body[name].json()));
  }
  Json conversation;
  conversation["chat_template_kwargs"] = read_variables(body["chat_template_kwargs"]);
  conversation["continue_final_message"] = body["continue_final_message"].flag_or(false);
  read_thinking(body, conversation);
  return conversation;
}

ChatPrompt chat_prompt(const ApiRequest& request, Json conversation) {
  prepare(request, conversation);
  return render(request, std::move(conversation));
}

Generation chat_generation(const ApiRequest& request, Json conversation,
                           std::string_view limit_name) {
  Generation generation{.prompts = {}, .options = read_options(request, limit_name)};
  const Json& tool_choice = request.body["tool_choice"].json();
  generation.options.ends_at_first_call =
      !request.body["parallel_tool_calls"].flag_or(true) ||
      (tool_choice.is_object() &&
       request.body["tool_choice"]["disable_parallel_tool_use"].flag_or(false));
  prepare(request, conversation);
  require_room_for(request.model, shown_texts(conversation));
  generation.prompts.push_back(render(request, std::move(conversation)));
  require_fit(request.model, generation.prompts.front().tokens);
  return generation;
}

Json text_part(const std::string& text) {
  return {{"type", "text"}, {"text", text}};
}

Json function_tool(const std::string& name, const std::string& description, const Json& schema) {
  Json function = {{"name", name}};
  if (!description.empty()) {
    function["description"] = description;
  }
  if (!schema.is_null()) {
    function["parameters"] = schema;
  }
  return {{"type", "function"}, {"function", std::move(function)}};
}

Json function_call(const std::string& id, const std::string& name, const Json& arguments) {
  Json function = {{"name", name}, {"arguments", arguments}};
  return {{"id", id}, {"type", "function"}, {"function", std::move(function)}};
}

Json tool_message(const std::string& call_id, Json content) {
  return {{"role", "tool"}, {"tool_call_id", call_id}, {"content", std::move(content)}};
}

}  // namespace moerun::server
