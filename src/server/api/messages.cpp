// Anthropic's /v1/messages.
#include <nlohmann/json.hpp>

#include "server/api/api.h"

namespace moerun::server {
namespace {

using Kind = ReplyEvent::Kind;

// Clients drop thinking that is not signed. Nothing reads this when it comes back.
constexpr const char* kSignature = "bW9lcnVu";

class MessageReply : public Reply {
 public:
  MessageReply(std::string model, bool streams)
      : Reply(Dialect::anthropic, streams), model_(std::move(model)) {}

  void add(const Delta& delta) override {
    start();
    for (const ReplyEvent& piece : delta.pieces) {
      if (piece.kind == Kind::tool_call) {
        add_call(piece);
      } else {
        add_text(piece);
      }
    }
    if (delta.ending) {
      stop_reason_ = reason_for(*delta.ending);
      stop_sequence_ = delta.ending == Ending::stop_string ? Json(delta.stop_string) : Json();
    }
  }

  void ping() override {
    start();
    send_named({{"type", "ping"}});
  }

  void end() override {
    close_block();
    const Json change = {{"stop_reason", stop_reason_}, {"stop_sequence", stop_sequence_}};
    send_named({{"type", "message_delta"}, {"delta", change}, {"usage", usage_json()}});
    send_named({{"type", "message_stop"}});
    send_whole(message());
  }

 private:
  static const char* reason_for(Ending ending) {
    switch (ending) {
      case Ending::stop_string:
        return "stop_sequence";
      case Ending::tool_calls:
        return "tool_use";
      case Ending::length:
        return "max_tokens";
      default:
        return "end_turn";
    }
  }

  // As late as it can be, since it tells how much of the prompt was cached.
  void start() {
    if (!std::exchange(has_started_, true)) {
      send_named({{"type", "message_start"}, {"message", message()}});
    }
  }

  void add_text(const ReplyEvent& piece) {
    const bool thinks = piece.kind == Kind::reasoning;
    const std::string name = thinks ? "thinking" : "text";
    if (open_ != piece.kind) {
      Json block = {{"type", name}, {name, ""}};
      if (thinks) {
        block["signature"] = "";
      }
      open_block(piece.kind, std::move(block));
    }
    blocks_.back()[name].get_ref<std::string&>() += piece.text;
    send_delta({{"type", name + "_delta"}, {name, piece.text}});
  }

  void add_call(const ReplyEvent& call) {
    open_block(Kind::tool_call, {{"type", "tool_use"},
                                 {"id", new_id("toolu_")},
                                 {"name", call.name},
                                 {"input", Json::object()}});
    blocks_.back()["input"] = parse_json(call.text, "a tool call");
    send_delta({{"type", "input_json_delta"}, {"partial_json", call.text}});
    close_block();
  }

  void open_block(Kind kind, Json block) {
    close_block();
    open_ = kind;
    send_named(
        {{"type", "content_block_start"}, {"index", blocks_.size()}, {"content_block", block}});
    blocks_.push_back(std::move(block));
  }

  void send_delta(const Json& change) {
    send_named({{"type", "content_block_delta"}, {"index", blocks_.size() - 1}, {"delta", change}});
  }

  void close_block() {
    if (open_ == Kind::reasoning) {
      blocks_.back()["signature"] = kSignature;
      send_delta({{"type", "signature_delta"}, {"signature", kSignature}});
    }
    if (std::exchange(open_, std::nullopt)) {
      send_named({{"type", "content_block_stop"}, {"index", blocks_.size() - 1}});
    }
  }

  [[nodiscard]] Json usage_json() const {
    return {{"input_tokens", usage.prompt - usage.cached},
            {"cache_creation_input_tokens", 0},
            {"cache_read_input_tokens", usage.cached},
            {"output_tokens", usage.completion}};
  }

  [[nodiscard]] Json message() const {
    return {{"id", id_},
            {"type", "message"},
            {"role", "assistant"},
            {"model", model_},
            {"content", blocks_},
            {"stop_reason", stop_reason_},
            {"stop_sequence", stop_sequence_},
            {"usage", usage_json()}};
  }

  std::string model_;
  std::string id_ = new_id("msg_");
  bool has_started_ = false;
  Json blocks_ = Json::array();
  std::optional<Kind> open_;  // The kind of the last block, if it may grow.
  Json stop_reason_;
  Json stop_sequence_;
};

// A block that is not text keeps only its type, from which ChatFormat writes a note.
Json content_part(const Field& block) {
  const std::string type = block["type"].text();
  if (type == "tool_reference") {  // What a search for tools found. All are offered from the start.
    return text_part("Available tool: " + block["tool_name"].text());
  }
  if (type == "document" && block["source"]["type"].text_or("") == "text") {
    return text_part(block["source"]["data"].text());
  }
  return type == "text" ? text_part(block["text"].text()) : Json{{"type", type}};
}

Json content_of(const Field& content) {
  if (!content.is_list()) {
    return content.text_or("");
  }
  Json parts = Json::array();
  for (const Field& block : content.items()) {
    parts.push_back(content_part(block));
  }
  return parts;
}

void add_system(Json& messages, const Field& system) {
  Json content = content_of(system);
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
      messages.push_back(tool_message(block["tool_use_id"].text(), content_of(block["content"])));
      has_results = true;
    } else if (type == "tool_use") {
      message["tool_calls"].push_back(
          function_call(block["id"].text(), block["name"].text(), block["input"].json()));
    } else if (type == "thinking") {
      reasoning += block["thinking"].text();
    } else if (type != "redacted_thinking") {
      message["content"].push_back(content_part(block));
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

// A tool with a type of its own, such as web search, is one that Anthropic runs or defines.
Json read_tools(const Field& tools) {
  Json list = Json::array();
  for (const Field& tool : tools.items()) {
    if (tool["type"].text_or("custom") == "custom") {
      list.push_back(function_tool(tool["name"].text(), tool["description"].text_or(""),
                                   tool["input_schema"].json()));
    }
  }
  return list;
}

ChatPrompt read_prompt(const ServedModel& model, const Field& body) {
  Json conversation;
  conversation["chat_template_kwargs"] = body["chat_template_kwargs"].json();
  conversation["reasoning_effort"] = body["output_config"]["effort"].json();
  if (const Field thinking = body["thinking"]) {
    if (thinking["type"].text() == "disabled") {
      conversation["reasoning_effort"] = "none";
    } else if (!body["chat_template_kwargs"]["enable_thinking"]) {
      conversation["chat_template_kwargs"]["enable_thinking"] = true;
    }
  }
  conversation["tools"] = allows_tools(body["tool_choice"]) ? read_tools(body["tools"]) : Json();
  conversation["messages"] = read_messages(body);
  return chat_prompt(model, std::move(conversation));
}

}  // namespace

Generation messages(const ServedModel& model, const Field& body) {
  require_plain_text(body["output_config"]["format"]);
  require_plain_text(body["output_format"]);
  const ChatPrompt prompt = read_prompt(model, body);
  const Field limit = body["max_tokens"];
  const Field stop = body["stop_sequences"];
  Generation generation = chat_generation(model, body, {limit, stop}, prompt);
  generation.ends_at_first_call = body["tool_choice"]["disable_parallel_tool_use"].flag_or(false);
  generation.reply = std::make_unique<MessageReply>(model.name, body["stream"].flag_or(false));
  return generation;
}

Json count_message_tokens(const ServedModel& model, const Field& body) {
  const std::size_t count = read_prompt(model, body).tokens.size();
  return {{"input_tokens", count}};
}

}  // namespace moerun::server
