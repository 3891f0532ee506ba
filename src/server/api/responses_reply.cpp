// The output of OpenAI's /v1/responses.
#include "server/api/responses_reply.h"

#include <nlohmann/json.hpp>

#include "server/json.h"

namespace moerun::server {
namespace {

using Kind = ReplyEvent::Kind;

// A model that writes other arguments than the one string gets them passed on as they are.
std::string custom_input(const std::string& arguments) {
  const Json object = parse_json(arguments, "a tool call");
  const bool is_one_text = object.size() == 1 && object.front().is_string();
  return is_one_text ? object.front().get<std::string>() : arguments;
}

class ResponsesReply : public Reply {
 public:
  ResponsesReply(bool streams, const Json& settings, OfferedTools tools)
      : Reply(Dialect::openai, streams), settings_(json_text(settings)), tools_(std::move(tools)) {
    settings_.erase(0, 1);
    // A stream's first two events repeat them, and its last may follow at once.
    hold((streams ? 6 : 2) * settings_.size());
  }

  void begin() override {
    send_response("created", response("in_progress"));
    ping();
  }

  void add(const Delta& delta) override {
    for (const ReplyEvent& piece : delta.pieces) {
      hold(piece);
      if (piece.kind == Kind::tool_call) {
        add_call(piece);
      } else {
        add_text(piece);
      }
    }
    is_cut_ = is_cut(delta.ending);
  }

  // Codex takes only events as signs of life.
  void ping() override { send_response("in_progress", response("in_progress")); }

  // A reply that was cut also ends in `completed`: on `incomplete`, Codex asks again.
  void end() override {
    const char* status = is_cut_ ? "incomplete" : "completed";
    close_text(status);
    Json last = response(status);
    if (is_cut_) {
      last["incomplete_details"] = {{"reason", "max_output_tokens"}};
    }
    const Json cache = {{"cached_tokens", usage.cached_tokens}, {"cache_write_tokens", 0}};
    last["usage"] = {
        {"input_tokens", usage.prompt_tokens},
        {"input_tokens_details", cache},
        {"output_tokens", usage.tokens},
        {"output_tokens_details", with_drafts({{"reasoning_tokens", usage.reasoning_tokens}})},
        {"total_tokens", usage.prompt_tokens + usage.tokens}};
    send_response("completed", last);
    if (!streams()) {
      send_whole(open_object(last) + settings_);
    }
  }

  void fail(const ApiError& error) override {
    Json last = response("failed");
    const char* code = error.status == 429 ? "rate_limit_exceeded" : "server_error";
    last["error"] = {{"code", error.code.empty() ? code : error.code}, {"message", error.what()}};
    send_response("failed", last);
  }

 private:
  void add_text(const ReplyEvent& piece) {
    if (open_ != piece.kind) {
      open_text(piece.kind);
    }
    text_ += piece.text;
    send_text(".delta", "delta", piece.text);
  }

  void open_text(Kind kind) {
    close_text("completed");
    open_ = kind;
    if (kind == Kind::reasoning) {
      item_ = {{"type", "reasoning"}, {"id", new_id("rs_")}, {"summary", Json::array()}};
    } else {
      item_ = {{"type", "message"}, {"id", new_id("msg_")}, {"role", "assistant"}};
    }
    item_["content"] = Json::array();
    open_item();
    send_about_item("content_part.added", {{"content_index", 0}, {"part", part()}});
  }

  void close_text(const char* status) {
    if (!open_) {
      return;
    }
    send_text(".done", "text", text_);
    send_about_item("content_part.done", {{"content_index", 0}, {"part", part()}});
    item_["content"].push_back(part());
    close_item(status);
    open_.reset();
    text_.clear();
  }

  [[nodiscard]] std::string part_type() const {
    return open_ == Kind::reasoning ? "reasoning_text" : "output_text";
  }

  [[nodiscard]] Json part() const {
    Json object = {{"type", part_type()}, {"text", text_}};
    if (open_ == Kind::content) {
      object["annotations"] = Json::array();
    }
    return object;
  }

  void send_text(const char* suffix, const char* name, const std::string& text) {
    Json event = {{"content_index", 0}, {name, text}};
    if (open_ == Kind::content) {
      event["logprobs"] = Json::array();
    }
    send_about_item(part_type() + suffix, std::move(event));
  }

  void add_call(const ReplyEvent& call) {
    close_text("completed");
    const auto offered = tools_.find(call.name);
    const OfferedTool tool = offered == tools_.end() ? OfferedTool{"", call.name} : offered->second;
    const std::string type = tool.is_custom ? "custom_tool_call" : "function_call";
    const std::string field = tool.is_custom ? "input" : "arguments";
    const std::string value = tool.is_custom ? custom_input(call.text) : call.text;
    item_ = {{"type", type},
             {"id", new_id(tool.is_custom ? "ctc_" : "fc_")},
             {"call_id", new_id("call_")},
             {"name", tool.name},
             {field, ""}};
    if (!tool.name_space.empty()) {
      item_["namespace"] = tool.name_space;
    }
    open_item();
    const std::string event = type + "_" + field;
    send_about_item(event + ".delta", {{"delta", value}});
    send_about_item(event + ".done", {{"name", tool.name}, {field, value}});
    item_[field] = value;
    close_item("completed");
  }

  void open_item() {
    item_["status"] = "in_progress";
    send("output_item.added", {{"output_index", items_.size()}, {"item", item_}});
  }

  void close_item(const char* status) {
    item_["status"] = status;
    send("output_item.done", {{"output_index", items_.size()}, {"item", item_}});
    items_.push_back(item_);
  }

  void send_about_item(const std::string& type, Json event) {
    event["item_id"] = item_["id"];
    event["output_index"] = items_.size();
    send(type, event);
  }

  void send(const std::string& type, const Json& fields) {
    if (streams()) {
      Json event = {{"type", "response." + type}, {"sequence_number", events_++}};
      event.update(fields);
      send_named(event);
    }
  }

  void send_response(const std::string& type, const Json& object) {
    if (streams()) {
      const std::string name = "response." + type;
      const std::string event = open_object({{"type", name}, {"sequence_number", events_++}});
      send_event(name, {event, R"("response":)", open_object(object), settings_, "}"});
    }
  }

  // But for its settings.
  [[nodiscard]] Json response(const char* status) const {
    Json object = {{"id", id_},        {"object", "response"}, {"created_at", created_},
                   {"status", status}, {"error", nullptr},     {"incomplete_details", nullptr}};
    object["output"] = items_;
    return object;
  }

  std::string settings_;  // The last members of a response, and its closing brace.
  OfferedTools tools_;
  std::string id_ = new_id("resp_");
  std::int64_t created_ = unix_time();
  std::int64_t events_ = 0;
  Json items_ = Json::array();  // Those that are done.
  Json item_;                   // The one after them.
  std::optional<Kind> open_;    // Its kind, if it is a text that may grow.
  std::string text_;
  bool is_cut_ = false;
};

}  // namespace

std::unique_ptr<Reply> make_responses_reply(bool streams, const Json& settings,
                                            OfferedTools tools) {
  return std::make_unique<ResponsesReply>(streams, settings, std::move(tools));
}

}  // namespace moerun::server
