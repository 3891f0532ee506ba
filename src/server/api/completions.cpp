// OpenAI's /v1/completions, with the echo and log-probabilities that evaluation harnesses score by.
#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "server/api/api.h"
#include "server/api/choices_reply.h"
#include "server/demands.h"

namespace moerun::server {
namespace {

// Of the prompts of all choices. Each is held in memory, and so is each of its scores.
constexpr std::int64_t kMaxTokensAndScores = 1 << 22;

// What an answer repeats of a prompt.
struct Echo {
  std::int64_t characters = 0;    // Of its text, if it is scored.
  std::string text{};             // If it is echoed,
  std::vector<TokenId> tokens{};  // and also scored.
};

// A token may hold only the end of a character, which its start has already counted.
std::int64_t count_character_starts(std::string_view bytes) {
  return std::ranges::count_if(bytes, [](char byte) { return (byte & 0xc0) != 0x80; });
}

class CompletionReply : public ChoicesReply {
 public:
  CompletionReply(const ApiRequest& request, std::vector<Echo> echoes, const ReplyOptions& options)
      : ChoicesReply(request, {"cmpl-", "text_completion", "text_completion"},
                     static_cast<int>(echoes.size()) * options.copies),
        echoes_(std::move(echoes)),
        choices_(echoes_.size() * options.copies),
        scores_(options.top_logprobs.has_value()) {
    // One token's event may bring a whole prompt, before the budget is asked again.
    constexpr std::size_t kWrittenScoreBytes = 64;
    std::size_t largest = 0;
    for (const Echo& echo : echoes_) {
      hold(echo.text.capacity() + echo.tokens.size() * sizeof(TokenId));
      const std::size_t scores = echo.tokens.size() * (options.top_logprobs.value_or(0) + 2);
      largest = std::max(largest, scores * kWrittenScoreBytes + 2 * most_json_bytes(echo.text));
    }
    hold(largest);
  }

  void add(const Delta& delta) override {
    Choice& choice = choices_.at(delta.choice);
    if (!std::exchange(choice.has_begun, true)) {
      start(choice, echoes_.at(delta.choice / (choices_.size() / echoes_.size())), delta.event);
    }
    if (scores_ && delta.keeps_token) {
      score(choice, delta.event.token, &delta.event.logprobs);
    }
    for (const ReplyEvent& piece : delta.pieces) {
      choice.text += piece.text;
      count_text(piece.text);
    }
    choice.ending = delta.ending;
    if (streams() && (!choice.text.empty() || scores_ || delta.ending != Ending::none)) {
      std::string text;
      write_choice(delta.choice, text);
      send_choice(text);
    }
  }

 private:
  static constexpr std::array kLists{"tokens", "token_logprobs", "top_logprobs", "text_offset"};

  // With the text and the scores that are not yet sent.
  struct Choice {
    bool has_begun = false;
    std::int64_t offset = 0;  // In characters, from the start of the prompt.
    std::string text;
    std::array<std::string, kLists.size()> lists;  // Their elements.
    Ending ending = Ending::none;
  };

  void start(Choice& choice, const Echo& echo, const TokenEvent& first) {
    choice.offset = echo.characters;
    choice.text = echo.text;
    count_text(echo.text);
    // Offsets count back from the prompt's end, since a BOS before it is not in its text.
    for (const TokenId token : echo.tokens) {
      choice.offset -= count_character_starts(model().bytes_of(token));
    }
    for (std::size_t index = 0; index < echo.tokens.size(); ++index) {
      const Logprobs* logprobs = index == 0 ? nullptr : &first.prompt_logprobs.at(index - 1);
      score(choice, echo.tokens[index], logprobs);
    }
  }

  void score(Choice& choice, TokenId token, const Logprobs* logprobs) {
    const std::string text = valid_text(model().bytes_of(token));
    Json top;
    if (logprobs != nullptr) {
      // Parts of characters share the text U+FFFD, which `emplace` leaves to the likeliest.
      for (const Candidate& candidate : logprobs->top) {
        top.emplace(valid_text(model().bytes_of(candidate.token)), candidate.logprob);
      }
      top.emplace(text, logprobs->chosen);
    }
    auto& [tokens, token_logprobs, top_logprobs, text_offsets] = choice.lists;
    add_to_list(tokens, text);
    add_to_list(token_logprobs, logprobs != nullptr ? Json(logprobs->chosen) : Json());
    add_to_list(top_logprobs, top);
    add_to_list(text_offsets, std::max<std::int64_t>(choice.offset, 0));
    choice.offset += count_character_starts(model().bytes_of(token));
  }

  void write_choice(int index, std::string& text) override {
    Choice& choice = choices_.at(index);
    text += open_object({{"index", index},
                         {"text", std::exchange(choice.text, {})},
                         {"finish_reason", finish_reason(choice.ending)}});
    text += R"("logprobs":)";
    for (std::size_t list = 0; scores_ && list < kLists.size(); ++list) {
      text += fmt::format(R"({}"{}":[)", list == 0 ? '{' : ',', kLists.at(list));
      text.append(std::exchange(choice.lists.at(list), {})).append("]");
    }
    text += scores_ ? "}}" : "null}";
  }

  std::vector<Echo> echoes_;
  std::vector<Choice> choices_;  // The same number for each prompt, in the prompts' order.
  bool scores_;
};

// Each is a text or a list of token ids.
std::vector<Field> find_prompts(const Field& field, int copies) {
  if (!field.is_text() && (!field.is_list() || field.json().empty())) {
    field.reject("must be a string, a list of token ids, or a list of either");
  }
  const bool is_batch = field.is_list() && !field.json().front().is_number();
  if (is_batch && field.json().size() * copies > kMaxChoices) {
    throw ApiError(400, fmt::format("a request may ask for at most {} choices", kMaxChoices));
  }
  return is_batch ? field.items() : std::vector{field};
}

std::vector<TokenId> read_prompt(const ApiRequest& request, const Field& entry) {
  if (!entry.is_text()) {
    return token_ids(request.model, entry);
  }
  require_room_for(request.model, {entry.text()});
  return tokenize_text(request, entry.text());
}

Echo echo_of(const ApiRequest& request, const Field& entry, const std::vector<TokenId>& tokens,
             const ReplyOptions& options) {
  const bool echoes = request.body["echo"].flag_or(false);
  if (!echoes && !options.top_logprobs) {
    return {};
  }
  const std::string text = entry.is_text() ? entry.text() : valid_text(text_of(request, tokens));
  return {.characters = count_character_starts(text),
          .text = echoes ? text : "",
          .tokens = options.prompt_logprobs ? tokens : std::vector<TokenId>()};
}

}  // namespace

Generation completions(const ApiRequest& request) {
  const Field& body = request.body;
  Generation generation{.prompts = {}, .options = read_options(request, "max_tokens")};
  ReplyOptions& options = generation.options;
  options.copies = read_copies(body);
  if (const Field rivals = body["logprobs"]) {
    options.top_logprobs = rivals.integer(0, kMaxTopLogprobs);
    options.prompt_logprobs = body["echo"].flag_or(false);
  }
  const int scores = options.prompt_logprobs ? options.top_logprobs.value_or(0) : 0;
  std::vector<Echo> echoes;
  std::int64_t held = 0;
  for (const Field& entry : find_prompts(body["prompt"], options.copies)) {
    std::vector<TokenId>& tokens = generation.prompts.emplace_back().tokens;
    tokens = read_prompt(request, entry);
    require_fit(request.model, tokens);
    held += std::ssize(tokens) * options.copies * (1 + scores);
    if (held > kMaxTokensAndScores) {
      body["prompt"].reject(
          "has too many tokens for one request: send fewer prompts, or lower 'n' or 'logprobs'");
    }
    echoes.push_back(echo_of(request, entry, tokens, options));
  }
  constrain(request, generation);
  generation.reply = std::make_unique<CompletionReply>(request, std::move(echoes), options);
  return generation;
}

}  // namespace moerun::server
