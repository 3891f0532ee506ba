// The input of OpenAI's /v1/responses.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "server/api/api.h"
#include "server/api/responses_reply.h"
#include "server/conversation.h"

namespace moerun::server {
namespace {

// How the types begin of OpenAI's own tools that the client runs, and of their calls and results.
constexpr std::array kClientTools{"apply_patch", "computer", "local_shell", "shell"};

// Throws a FieldError for such a tool or item, since leaving it out would lose the client's work.
void refuse_client_tool(const Field& tool) {
  const std::string type = tool["type"].text();
  const auto starts_type = [&](const char* start) { return type.starts_with(start); };
  const bool is_hosted =
      type == "shell" && tool["environment"]["type"].text_or("").starts_with("container");
  if ((std::ranges::any_of(kClientTools, starts_type) && !is_hosted) ||
      tool["execution"].text_or("") == "client") {
    tool["type"].reject_value(fmt::format("that {}", kClientTool));
  }
}

std::string flat_name(const std::string& name_space, const std::string& name) {
  return name_space.empty() ? name : name_space + "__" + name;
}

// A part that is not text keeps only its type, from which ChatFormat writes a note.
Json content_of_parts(const Field& content) {
  if (!content.is_list()) {
    return Json::array({text_part(content.text_or(""))});
  }
  Json parts = Json::array();
  for (const Field& part : content.items()) {
    const std::string type = part["type"].text();
    if (type.ends_with("text") || type == "refusal") {
      parts.push_back(text_part(part[type == "refusal" ? "refusal" : "text"].text()));
    } else {
      parts.push_back({{"type", type}});
    }
  }
  return parts;
}

// Gathers items into messages. A turn's reasoning, text and calls are items, but one message.
class Conversation {
 public:
  void add_message(const std::string& role, Json content) {
    if (role != "assistant") {
      messages_.push_back({{"role", role}, {"content", std::move(content)}});
      return;
    }
    if (is_in_turn() && !turn()["content"].empty() && !turn().contains("tool_calls")) {
      begin_turn();
    }
    Json& parts = turn()["content"];
    parts.insert(parts.end(), content.begin(), content.end());
  }

  // Items of other types list tools, or record what OpenAI's own tools did.
  void add_item(const Field& item) {
    const std::string type = item["type"].text_or("message");
    if (type == "message") {
      add_message(item["role"].text(), content_of_parts(item["content"]));
    } else if (type == "agent_message") {
      add_message("user", content_of_parts(item["content"]));
    } else if (type == "reasoning") {
      add_reasoning(item);
    } else if (type == "function_call") {
      add_call(item, item["arguments"].json());
    } else if (type == "custom_tool_call") {
      const std::string input = item["input"].text();
      add_call(item, {{kCustomInput, input}});
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
      add_result(item);
    } else if (type == "configuration_update") {
      apply_update(item);
    } else if (type == "item_reference" || type.starts_with("compaction")) {
      item.reject(kStateless);
    } else {
      refuse_client_tool(item);
    }
  }

  void move_into(Json& conversation) {
    conversation["messages"] = std::move(messages_);
    if (!effort_.is_null()) {
      conversation["reasoning_effort"] = effort_;
    }
  }

 private:
  [[nodiscard]] bool is_in_turn() const {
    return !messages_.empty() && messages_.back()["role"] == "assistant";
  }

  void begin_turn() { messages_.push_back({{"role", "assistant"}, {"content", Json::array()}}); }

  Json& turn() {
    if (!is_in_turn()) {
      begin_turn();
    }
    return messages_.back();
  }

  void add_reasoning(const Field& item) {
    const bool has_content = !item["content"].items().empty();
    for (const Field& part : item[has_content ? "content" : "summary"].items()) {
      Json& reasoning = *turn().emplace("reasoning_content", "").first;
      reasoning.get_ref<std::string&>() += part["text"].text();
    }
  }

  void add_call(const Field& item, const Json& arguments) {
    const std::string name = flat_name(item["namespace"].text_or(""), item["name"].text());
    turn()["tool_calls"].push_back(function_call(item["call_id"].text(), name, arguments));
  }

  // Without an id, it answers the next open call, or else tells of an event from outside.
  void add_result(const Field& item) {
    Json message = tool_message(item["call_id"].text_or(""), content_of_parts(item["output"]));
    if (const std::string name = item["name"].text_or(""); !name.empty()) {
      message["name"] = flat_name(item["namespace"].text_or(""), name);
    }
    messages_.push_back(std::move(message));
  }

  void apply_update(const Field& item) {
    refuse_fields(item, Api::responses);
    if (const Field format = item["text"]["format"]; format["type"].text_or("text") != "text") {
      format.reject("is not supported here: give it in the request's own 'text'");
    }
    if (const Field tools = item["tools"]; !tools.json().empty()) {
      tools.reject("is not supported: list the tools that the model may call in 'tools'");
    }
    if (const Field effort = item["reasoning"]["effort"]) {
      effort_ = effort.json();
    }
  }

  Json messages_ = Json::array();
  Json effort_;  // Of the last update that has one.
};

Conversation read_input(const Field& body) {
  Conversation conversation;
  if (const std::string instructions = body["instructions"].text_or(""); !instructions.empty()) {
    conversation.add_message("system", instructions);
  }
  const Field input = body["input"];
  if (input.is_text()) {
    conversation.add_message("user", input.text());
  } else if (input.is_list()) {
    for (const Field& item : input.items()) {
      conversation.add_item(item);
    }
  } else {
    input.reject("must be a string or a list of items");
  }
  return conversation;
}

Json custom_schema(const Field& tool) {
  const std::string grammar = tool["format"]["definition"].text_or("");
  Json input = {{"type", "string"}};
  if (!grammar.empty()) {
    input["description"] = "Plain text in this grammar:\n" + grammar;
  }
  return {{"type", "object"},
          {"properties", {{kCustomInput, input}}},
          {"required", Json::array({kCustomInput})}};
}

// The client's own tools as functions, without those that OpenAI would run.
class Toolbox {
 public:
  // For the model names that it knows, Codex lists its tools in items of the input.
  void add_all(const Field& body) {
    add(body["tools"], "");
    if (!body["input"].is_list()) {
      return;
    }
    for (const Field& item : body["input"].items()) {
      if (item["type"].text_or("") == "additional_tools") {
        add(item["tools"], "");
      }
    }
  }

  Json functions = Json::array();
  OfferedTools offered;
  std::vector<ReplyDemand::Tool> callable;  // In the order of `functions`.

 private:
  void add(const Field& tools, const std::string& name_space) {
    for (const Field& tool : tools.items()) {
      const std::string type = tool["type"].text();
      if (type == "namespace") {
        add(tool["tools"], tool["name"].text());
      } else if (type == "function" || type == "custom") {
        add_one(tool, {name_space, tool["name"].text(), type == "custom"});
      } else {
        refuse_client_tool(tool);
      }
    }
  }

  // A later tool of the same name takes the earlier one's place.
  void add_one(const Field& tool, const OfferedTool& meaning) {
    const std::string name = flat_name(meaning.name_space, meaning.name);
    const Json schema = meaning.is_custom ? custom_schema(tool) : tool["parameters"].json();
    const std::size_t place = places_.try_emplace(name, places_.size()).first->second;
    functions[place] = function_tool(name, tool["description"].text_or(""), schema);
    offered[name] = meaning;
    static const Json no_tool;
    static const Json any_input = custom_schema(Field(no_tool));
    const ReplyDemand::Tool own{name, meaning.is_custom ? Field(any_input) : tool["parameters"],
                                tool["strict"].flag_or(false)};
    callable.resize(places_.size(), own);
    callable[place] = own;
  }

  std::map<std::string, std::size_t> places_;  // In `functions`.
};

Json settings_of(const ServedModel& model, const Field& body) {
  Json settings = {{"model", model.name()}};
  settings["parallel_tool_calls"] = body["parallel_tool_calls"].flag_or(true);
  settings["tool_choice"] = body["tool_choice"] ? body["tool_choice"].json() : Json("auto");
  settings["tools"] = body["tools"] ? body["tools"].json() : Json::array();
  return settings;
}

void refuse_scores(const Field& include) {
  for (const Field& wanted : include.items()) {
    if (wanted.text().ends_with("logprobs")) {
      wanted.reject("is not supported: log-probabilities come with a chat completion");
    }
  }
}

// Reasoning before the user's last message goes.
void keep_current_reasoning(Json& messages) {
  const auto is_users = [](const Json& message) { return message["role"] == "user"; };
  const auto last = std::find_if(messages.rbegin(), messages.rend(), is_users);
  std::for_each(last, messages.rend(), [](Json& message) { message.erase("reasoning_content"); });
}

}  // namespace

Generation responses(const ApiRequest& request) {
  const Field& body = request.body;
  Json conversation = begin_conversation(request);
  refuse_scores(body["include"]);
  Toolbox tools;
  if (allows_tools(body["tool_choice"])) {
    tools.add_all(body);
  }
  conversation["tools"] = std::move(tools.functions);
  read_input(body).move_into(conversation);
  if (body["reasoning"]["context"].text_or("") == "current_turn") {
    keep_current_reasoning(conversation["messages"]);
  }

  const bool streams = body["stream"].flag_or(false);
  Generation generation;
  try {
    generation = chat_generation(request, std::move(conversation), "max_output_tokens");
    constrain(request, generation, std::move(tools.callable));
  } catch (const ApiError& error) {
    // Codex recognises an overflow only in a stream that has begun.
    if (!streams || error.code != kOverflowCode) {
      throw;
    }
    generation.refusal = error;
  }
  generation.reply =
      make_responses_reply(streams, settings_of(request.model, body), std::move(tools.offered));
  return generation;
}

}  // namespace moerun::server
