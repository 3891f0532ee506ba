// OpenAI's /v1/chat/completions.
#include "server/api/api.h"
#include "server/api/choices_reply.h"

namespace moerun::server {
namespace {

class ChatReply : public ChoicesReply {
 public:
  ChatReply(const ServedModel& model, const Field& body, std::size_t choices, bool scores)
      : ChoicesReply(model, body, {"chatcmpl-", "chat.completion", "chat.completion.chunk"}),
        choices_(choices),
        scores_(scores) {}

  void add(const Delta& delta) override {
    Choice& choice = choices_.at(delta.choice);
    // The role waits for the first token, since clients time that by the first chunk.
    if (!std::exchange(choice.has_begun, true)) {
      send_change(delta.choice, {{"role", "assistant"}, {"content", ""}});
    }
    if (scores_ && delta.keeps_token && delta.event.finish != Finish::stop_token) {
      choice.logprobs.push_back(score_with_rivals(delta.event));
    }
    for (const ReplyEvent& piece : delta.pieces) {
      send_change(delta.choice, take(choice, piece));
    }
    choice.ending = delta.ending;
    if (delta.ending) {
      send_change(delta.choice, Json::object());
    }
  }

 private:
  struct Choice {
    bool has_begun = false;
    std::string reasoning;
    std::string content;
    Json calls = Json::array();
    Json logprobs = Json::array();  // Not yet sent.
    std::optional<Ending> ending;
  };

  // Adds a piece to the message, and returns the change as a stream tells it.
  static Json take(Choice& choice, const ReplyEvent& piece) {
    if (piece.kind == ReplyEvent::Kind::tool_call) {
      Json call = function_call(new_id("call_"), piece.name, piece.text);
      choice.calls.push_back(call);
      call["index"] = choice.calls.size() - 1;
      return {{"tool_calls", Json::array({call})}};
    }
    const bool is_reasoning = piece.kind == ReplyEvent::Kind::reasoning;
    (is_reasoning ? choice.reasoning : choice.content) += piece.text;
    return {{is_reasoning ? "reasoning_content" : "content", piece.text}};
  }

  [[nodiscard]] Json score(TokenId token, float logprob) const {
    const std::string_view bytes = bytes_of(token);
    return {{"token", bytes},
            {"logprob", logprob},
            {"bytes", std::vector<std::uint8_t>(bytes.begin(), bytes.end())}};
  }

  [[nodiscard]] Json score_with_rivals(const TokenEvent& event) const {
    Json entry = score(event.token, event.logprobs.chosen);
    Json& rivals = entry["top_logprobs"] = Json::array();
    for (const Candidate& candidate : event.logprobs.top) {
      rivals.push_back(score(candidate.token, candidate.logprob));
    }
    return entry;
  }

  Json choice_with(int index, const char* name, Json value) {
    Choice& choice = choices_.at(index);
    Json logprobs;
    if (scores_) {
      logprobs["content"] = std::exchange(choice.logprobs, Json::array());
    }
    return {{"index", index},
            {name, std::move(value)},
            {"logprobs", std::move(logprobs)},
            {"finish_reason", finish_reason(choice.ending)}};
  }

  void send_change(int index, Json change) {
    if (streams()) {
      send_choice(choice_with(index, "delta", std::move(change)));
    }
  }

  Json whole_choices() override {
    Json list = Json::array();
    for (const Choice& choice : choices_) {
      const bool only_calls = choice.content.empty() && !choice.calls.empty();
      Json message = {{"role", "assistant"},
                      {"content", only_calls ? Json() : Json(choice.content)}};
      if (!choice.reasoning.empty()) {
        message["reasoning_content"] = choice.reasoning;
      }
      if (!choice.calls.empty()) {
        message["tool_calls"] = choice.calls;
      }
      list.push_back(choice_with(static_cast<int>(list.size()), "message", std::move(message)));
    }
    return list;
  }

  std::vector<Choice> choices_;
  bool scores_;
};

}  // namespace

Generation chat_completions(const ServedModel& model, const Field& body) {
  refuse_constraints(body);
  if (const Field functions = body["functions"]; !functions.items().empty()) {
    functions.reject("is not supported: use 'tools'");
  }
  Json conversation;
  conversation["reasoning_effort"] = body["reasoning_effort"].json();
  conversation["chat_template_kwargs"] = body["chat_template_kwargs"].json();
  conversation["tools"] = allows_tools(body["tool_choice"]) ? body["tools"].json() : Json();
  conversation["messages"] = body["messages"].json();
  const ChatPrompt prompt = chat_prompt(model, std::move(conversation));

  const Field limit = body[body["max_completion_tokens"] ? "max_completion_tokens" : "max_tokens"];
  const Field stop = body["stop"];
  Generation generation = chat_generation(model, body, {limit, stop}, prompt, read_copies(body));
  const bool scores = body["logprobs"].flag_or(false);
  const int rivals = body["top_logprobs"] ? body["top_logprobs"].integer(0, kMaxTopLogprobs) : 0;
  for (Request& choice : generation.choices) {
    choice.top_logprobs = scores ? std::optional(rivals) : std::nullopt;
  }
  generation.reply = std::make_unique<ChatReply>(model, body, generation.choices.size(), scores);
  return generation;
}

}  // namespace moerun::server
