// The input of Anthropic's /v1/messages.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <ranges>

#include "server/api/api.h"
#include "server/api/messages_reply.h"
#include "server/conversation.h"

namespace moerun::server {
namespace {

// How the types of the tools that Anthropic runs begin.
constexpr std::array kHostedTools{
    "web_search_", "web_fetch_", "code_execution_", "tool_search_tool_", "advisor_",
    "mcp_toolset", "wait_"};

void add_content(Json& parts, const Field& content);

// What a document or a search result says of itself.
void add_headings(Json& parts, const Field& block, std::initializer_list<const char*> names) {
  for (const char* name : names) {
    if (const std::string heading = block[name].text_or(""); !heading.empty()) {
      parts.push_back(text_part(heading));
    }
  }
}

// A block that is not text keeps only its type, from which ChatFormat writes a note.
void add_part(Json& parts, const Field& block) {
  const std::string type = block["type"].text();
  const std::string source = type == "document" ? block["source"]["type"].text_or("") : "";
  if (type == "text") {
    parts.push_back(text_part(block["text"].text()));
  } else if (type == "tool_reference") {
    // What a search for tools found. All are offered from the start.
    parts.push_back(text_part("Available tool: " + block["tool_name"].text()));
  } else if (type == "search_result") {
    add_headings(parts, block, {"title", "source"});
    add_content(parts, block["content"]);
  } else if (source == "text" || source == "content") {
    add_headings(parts, block, {"title", "context"});
    add_content(parts, block["source"][source == "text" ? "data" : "content"]);
  } else if (type == "tool_addition" || type == "tool_removal") {
    block["type"].reject("is not supported: list the tools that the model may call in 'tools'");
  } else {
    parts.push_back({{"type", type}});
  }
}

void add_content(Json& parts, const Field& content) {
  if (!content.is_list()) {
    parts.push_back(text_part(content.text()));
    return;
  }
  for (const Field& block : content.items()) {
    add_part(parts, block);
  }
}

Json content_of_blocks(const Field& content) {
  if (!content.is_list()) {
    return content.text_or("");
  }
  Json parts = Json::array();
  add_content(parts, content);
  return parts;
}

std::string thinking_of(const Field& block) {
  const std::string& shown = block["thinking"].text();
  const std::string signature = block["signature"].text_or("");
  const bool is_hidden = shown.empty() && signature.starts_with(kSignature);
  return is_hidden ? signature.substr(kSignature.size()) : shown;
}

void add_system(Json& messages, const Field& system) {
  Json content = content_of_blocks(system);
  if (content.is_array()) {
    // Claude Code changes this block from request to request, which would defeat prefix reuse.
    std::erase_if(content.get_ref<Json::array_t&>(), [](const Json& part) {
      return Field(part)["text"].text_or("").starts_with("x-anthropic-billing-header:");
    });
  }
  if (content.is_string() ? !system.text_or("").empty() : !content.empty()) {
    messages.push_back({{"role", "system"}, {"content", std::move(content)}});
  }
}

// Each result of a tool is a message of its own, which comes before the rest of the blocks.
void add_blocks(Json& messages, const std::string& role, const Field& blocks) {
  Json message = {{"role", role}, {"content", Json::array()}};
  std::string reasoning;
  bool has_results = false;
  for (const Field& block : blocks.items()) {
    const std::string type = block["type"].text();
    if (type == "tool_result") {
      messages.push_back(
          tool_message(block["tool_use_id"].text(), content_of_blocks(block["content"])));
      has_results = true;
    } else if (type == "tool_use") {
      message["tool_calls"].push_back(
          function_call(block["id"].text(), block["name"].text(), block["input"].json()));
    } else if (type == "thinking") {
      reasoning += thinking_of(block);
    } else if (type != "redacted_thinking") {
      add_part(message["content"], block);
    }
  }
  if (!reasoning.empty()) {
    message["reasoning_content"] = reasoning;
  }
  if (!has_results || !message["content"].empty()) {
    messages.push_back(std::move(message));
  }
}

Json read_messages(const Field& body) {
  Json messages = Json::array();
  add_system(messages, body["system"]);
  const std::vector<Field> turns = body["messages"].items();
  if (turns.empty()) {
    body["messages"].reject("must be a list of at least one message");
  }
  for (const Field& turn : turns) {
    const std::string role = turn["role"].text();
    if (role == "system") {
      add_system(messages, turn["content"]);
    } else if (role != "user" && role != "assistant") {
      turn["role"].reject("must be user, assistant or system");
    } else if (turn["content"].is_list()) {
      add_blocks(messages, role, turn["content"]);
    } else {
      const std::string text = turn["content"].text_or("");
      messages.push_back({{"role", role}, {"content", text}});
    }
  }
  return messages;
}

// Without those that Anthropic would run.
Json read_tools(const Field& tools) {
  Json list = Json::array();
  for (const Field& tool : tools.items()) {
    const std::string type = tool["type"].text_or("custom");
    const auto starts_type = [&](const char* start) { return type.starts_with(start); };
    if (type == "custom") {
      list.push_back(function_tool(tool["name"].text(), tool["description"].text_or(""),
                                   tool["input_schema"].json()));
    } else if (std::ranges::none_of(kHostedTools, starts_type)) {
      tool["type"].reject_value(fmt::format("that {}", kClientTool));
    }
  }
  return list;
}

std::vector<ReplyDemand::Tool> callable_tools(const Field& body) {
  std::vector<ReplyDemand::Tool> tools;
  for (const Field& tool :
       allows_tools(body["tool_choice"]) ? body["tools"].items() : std::vector<Field>()) {
    if (tool["type"].text_or("custom") == "custom") {
      tools.push_back({tool["name"].text(), tool["input_schema"], tool["strict"].flag_or(false)});
    }
  }
  return tools;
}

// Drops the reasoning of all but the assistant's last turns. Each follows a user's message.
void keep_last_reasoning(Json& messages, int turns) {
  bool has_reasoned = false;
  for (Json& message : messages.get_ref<Json::array_t&>() | std::views::reverse) {
    if (message["role"] == "user") {
      turns -= std::exchange(has_reasoned, false) ? 1 : 0;
    } else if (turns > 0) {
      has_reasoned = has_reasoned || message.contains("reasoning_content");
    } else {
      message.erase("reasoning_content");
    }
  }
}

// Claude Code sends an edit that clears thinking.
void apply_edits(Json& messages, const Field& edits) {
  for (const Field& edit : edits.items()) {
    if (!edit["type"].text().starts_with("clear_thinking_")) {
      edit.reject("is not supported: only thinking can be cleared, and a prompt is never cut");
    }
    const Field keep = edit["keep"];
    if (!keep.is_text() && keep["type"].text_or("") != "all") {
      keep_last_reasoning(messages, keep ? keep["value"].integer(0) : 1);
    }
  }
}

// A last message of the assistant is continued, unless it has nothing to go on from.
bool ends_in_prefill(Json& messages) {
  if (messages.empty() || messages.back()["role"] != "assistant") {
    return false;
  }
  const Json& last = messages.back();
  const Json& content = last["content"];
  const bool is_empty =
      content.is_string() ? content.get_ref<const std::string&>().empty() : content.empty();
  if (last.size() > 2 || !is_empty) {
    return true;
  }
  messages.erase(messages.size() - 1);
  return false;
}

Json read_conversation(const ApiRequest& request) {
  const Field& body = request.body;
  Json conversation = begin_conversation(request);
  conversation["tools"] = allows_tools(body["tool_choice"]) ? read_tools(body["tools"]) : Json();
  Json messages = read_messages(body);
  apply_edits(messages, body["context_management"]["edits"]);
  if (ends_in_prefill(messages)) {
    conversation["continue_final_message"] = true;
  }
  conversation["messages"] = std::move(messages);
  return conversation;
}

}  // namespace

Generation messages(const ApiRequest& request) {
  const Field& body = request.body;
  Generation generation = chat_generation(request, read_conversation(request), "max_tokens");
  constrain(request, generation, callable_tools(body));
  generation.reply = make_messages_reply(body["stream"].flag_or(false), request.model.name(),
                                         body["thinking"]["display"].text_or("") != "omitted");
  return generation;
}

Json count_message_tokens(const ApiRequest& request) {
  const std::size_t count = chat_prompt(request, read_conversation(request)).tokens.size();
  return {{"input_tokens", count}};
}

}  // namespace moerun::server
