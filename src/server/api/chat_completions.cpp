// OpenAI's /v1/chat/completions.
#include <nlohmann/json.hpp>

#include "server/api/api.h"
#include "server/api/choices_reply.h"
#include "server/conversation.h"

namespace moerun::server {
namespace {

class ChatReply : public ChoicesReply {
 public:
  ChatReply(const ApiRequest& request, int choices, bool scores)
      : ChoicesReply(request, {"chatcmpl-", "chat.completion", "chat.completion.chunk"}, choices),
        choices_(choices),
        scores_(scores) {}

  void add(const Delta& delta) override {
    Choice& choice = choices_.at(delta.choice);
    // The role waits for the first token, since clients time that by the first chunk.
    if (!std::exchange(choice.has_begun, true)) {
      send_change(delta.choice, {{"role", "assistant"}, {"content", ""}});
    }
    if (scores_ && delta.shows_token()) {
      add_to_list(choice.scores, score_with_rivals(delta.event));
    }
    for (const ReplyEvent& piece : delta.pieces) {
      send_change(delta.choice, take(choice, piece));
    }
    choice.ending = delta.ending;
    if (delta.ending != Ending::none) {
      send_change(delta.choice, Json::object());
    }
  }

 private:
  struct Choice {
    bool has_begun = false;
    std::string reasoning;
    std::string content;
    int call_count = 0;
    std::string calls;   // The elements of a list.
    std::string scores;  // Likewise, and not yet sent.
    Ending ending = Ending::none;
  };

  // Keeps a piece for a whole answer, and returns the change as a stream tells it.
  Json take(Choice& choice, const ReplyEvent& piece) {
    if (piece.kind == ReplyEvent::Kind::tool_call) {
      Json call = function_call(new_id("call_"), piece.name, piece.text);
      if (!streams()) {
        add_to_list(choice.calls, call);
      }
      call["index"] = choice.call_count++;
      return {{"tool_calls", Json::array({call})}};
    }
    const bool is_reasoning = piece.kind == ReplyEvent::Kind::reasoning;
    if (!streams()) {
      (is_reasoning ? choice.reasoning : choice.content) += piece.text;
      count_text(piece.text);
    }
    return {{is_reasoning ? "reasoning_content" : "content", piece.text}};
  }

  [[nodiscard]] Json score(TokenId token, float logprob) const {
    const std::string_view bytes = model().bytes_of(token);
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

  // `message` is the JSON of the member with that name.
  void write(int index, const char* name, std::string_view message, std::string& text) {
    Choice& choice = choices_.at(index);
    text += open_object({{"index", index}, {"finish_reason", finish_reason(choice.ending)}});
    text.append("\"").append(name).append("\":").append(message).append(R"(,"logprobs":)");
    if (scores_) {
      text.append(R"({"content":[)").append(std::exchange(choice.scores, {})).append("]}}");
    } else {
      text += "null}";
    }
  }

  void send_change(int index, const Json& change) {
    if (streams()) {
      std::string text;
      write(index, "delta", json_text(change), text);
      send_choice(text);
    }
  }

  void write_choice(int index, std::string& text) override {
    const Choice& choice = choices_.at(index);
    const bool only_calls = choice.content.empty() && !choice.calls.empty();
    Json message = {{"role", "assistant"}, {"content", only_calls ? Json() : Json(choice.content)}};
    if (!choice.reasoning.empty()) {
      message["reasoning_content"] = choice.reasoning;
    }
    write(index, "message",
          choice.calls.empty() ? json_text(message)
                               : open_object(message) + R"("tool_calls":[)" + choice.calls + "]}",
          text);
  }

  std::vector<Choice> choices_;
  bool scores_;
};

}  // namespace

Generation chat_completions(const ApiRequest& request) {
  const Field& body = request.body;
  Json conversation = begin_conversation(request);
  conversation["tools"] = allows_tools(body["tool_choice"]) ? body["tools"].json() : Json();
  conversation["messages"] = body["messages"].json();
  Generation generation =
      chat_generation(request, std::move(conversation), "max_completion_tokens");
  ReplyDemand offer;
  if (allows_tools(body["tool_choice"])) {
    offer.read_functions(body["tools"]);
  }
  constrain(request, generation, std::move(offer.tools));

  const int rivals = body["top_logprobs"] ? body["top_logprobs"].integer(0, kMaxTopLogprobs) : 0;
  const bool scores = body["logprobs"].flag_or(rivals > 0);
  generation.options.top_logprobs = scores ? std::optional(rivals) : std::nullopt;
  generation.options.copies = read_copies(body);
  generation.reply = std::make_unique<ChatReply>(request, generation.options.copies, scores);
  return generation;
}

}  // namespace moerun::server
