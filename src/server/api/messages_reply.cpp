// The output of Anthropic's /v1/messages.
#include "server/api/messages_reply.h"

#include <nlohmann/json.hpp>

#include "server/json.h"

namespace moerun::server {
namespace {

using Kind = ReplyEvent::Kind;

class MessageReply : public Reply {
 public:
  MessageReply(bool streams, std::string model, bool shows_thinking)
      : Reply(Dialect::anthropic, streams),
        model_(std::move(model)),
        shows_thinking_(shows_thinking) {}

  void add(const Delta& delta) override {
    start();
    for (const ReplyEvent& piece : delta.pieces) {
      hold(piece);
      if (piece.kind == Kind::tool_call) {
        add_call(piece);
      } else {
        add_text(piece);
      }
    }
    if (delta.ending != Ending::none) {
      stop_reason_ = reason_for(delta.ending);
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
    send_whole(json_text(message()));
  }

 private:
  static const char* reason_for(Ending ending) {
    switch (ending) {
      case Ending::stop_string:
        return "stop_sequence";
      case Ending::tool_calls:
        return "tool_use";
      case Ending::max_tokens:
        return "max_tokens";
      case Ending::context:
        return "model_context_window_exceeded";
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
    if (thinks && !shows_thinking_) {
      hidden_thinking_ += piece.text;
      return;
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
      const std::string signature = std::string(kSignature) + std::exchange(hidden_thinking_, {});
      blocks_.back()["signature"] = signature;
      send_delta({{"type", "signature_delta"}, {"signature", signature}});
    }
    if (std::exchange(open_, std::nullopt)) {
      send_named({{"type", "content_block_stop"}, {"index", blocks_.size() - 1}});
    }
  }

  [[nodiscard]] Json usage_json() const {
    return with_drafts({{"input_tokens", usage.prompt_tokens - usage.cached_tokens},
                        {"cache_creation_input_tokens", 0},
                        {"cache_read_input_tokens", usage.cached_tokens},
                        {"output_tokens", usage.tokens}});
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
  bool shows_thinking_;
  std::string hidden_thinking_;  // Of the open block.
  std::string id_ = new_id("msg_");
  bool has_started_ = false;
  Json blocks_ = Json::array();
  std::optional<Kind> open_;  // The kind of the last block, if it may grow.
  Json stop_reason_;
  Json stop_sequence_;
};

}  // namespace

std::unique_ptr<Reply> make_messages_reply(bool streams, std::string model, bool shows_thinking) {
  return std::make_unique<MessageReply>(streams, std::move(model), shows_thinking);
}

}  // namespace moerun::server
