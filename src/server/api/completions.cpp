// OpenAI's /v1/completions, with the echo and log-probabilities that evaluation harnesses score by.
#include <algorithm>

#include "server/api/api.h"
#include "server/api/choices_reply.h"

namespace moerun::server {
namespace {

// Of the prompts of all choices. Each is held in memory, and so is each of its scores.
constexpr std::int64_t kMaxTokensAndScores = 1 << 22;

struct Prompt {
  std::vector<TokenId> tokens;
  std::string text;
};

// A token may hold only the end of a character, which its start has already counted.
std::int64_t count_character_starts(std::string_view bytes) {
  return std::ranges::count_if(bytes, [](char byte) { return (byte & 0xc0) != 0x80; });
}

class CompletionReply : public ChoicesReply {
 public:
  CompletionReply(const ServedModel& model, const Field& body, std::vector<Prompt> prompts,
                  const std::vector<Request>& choices)
      : ChoicesReply(model, body, {"cmpl-", "text_completion", "text_completion"}),
        prompts_(std::move(prompts)),
        choices_(choices.size()),
        echoes_(body["echo"].flag_or(false)),
        scores_(choices.front().top_logprobs.has_value()) {}

  void add(const Delta& delta) override {
    Choice& choice = choices_.at(delta.choice);
    if (!std::exchange(choice.has_begun, true)) {
      start(choice, prompts_.at(delta.choice / (choices_.size() / prompts_.size())), delta.event);
    }
    if (scores_ && delta.keeps_token) {
      score(choice, delta.event.token, &delta.event.logprobs);
    }
    for (const ReplyEvent& piece : delta.pieces) {
      choice.text += piece.text;
    }
    choice.ending = delta.ending;
    if (streams() && (!choice.text.empty() || scores_ || delta.ending)) {
      send_choice(take_choice(delta.choice));
    }
  }

 private:
  // With the text and the scores that are not yet sent.
  struct Choice {
    bool has_begun = false;
    std::int64_t offset = 0;  // In characters, from the start of the prompt.
    std::string text;
    Json logprobs = no_logprobs();
    std::optional<Ending> ending;
  };

  static Json no_logprobs() {
    Json lists;
    for (const char* name : {"tokens", "token_logprobs", "top_logprobs", "text_offset"}) {
      lists[name] = Json::array();
    }
    return lists;
  }

  void start(Choice& choice, const Prompt& prompt, const TokenEvent& first) const {
    choice.offset = count_character_starts(prompt.text);
    choice.text = echoes_ ? prompt.text : "";
    if (!echoes_ || !scores_) {
      return;
    }
    // Offsets count back from the prompt's end, since a BOS before it is not in its text.
    for (const TokenId token : prompt.tokens) {
      choice.offset -= count_character_starts(bytes_of(token));
    }
    for (std::size_t index = 0; index < prompt.tokens.size(); ++index) {
      const Logprobs* logprobs = index == 0 ? nullptr : &first.prompt_logprobs.at(index - 1);
      score(choice, prompt.tokens[index], logprobs);
    }
  }

  void score(Choice& choice, TokenId token, const Logprobs* logprobs) const {
    const std::string text = valid_text(bytes_of(token));
    Json top;
    if (logprobs != nullptr) {
      // Parts of characters share the text U+FFFD, which `emplace` leaves to the likeliest.
      for (const Candidate& candidate : logprobs->top) {
        top.emplace(valid_text(bytes_of(candidate.token)), candidate.logprob);
      }
      top.emplace(text, logprobs->chosen);
    }
    Json& lists = choice.logprobs;
    lists["tokens"].push_back(text);
    lists["token_logprobs"].push_back(logprobs != nullptr ? Json(logprobs->chosen) : Json());
    lists["top_logprobs"].push_back(std::move(top));
    lists["text_offset"].push_back(std::max<std::int64_t>(choice.offset, 0));
    choice.offset += count_character_starts(bytes_of(token));
  }

  Json take_choice(int index) {
    Choice& choice = choices_.at(index);
    return {{"index", index},
            {"text", std::exchange(choice.text, {})},
            {"logprobs", scores_ ? std::exchange(choice.logprobs, no_logprobs()) : Json()},
            {"finish_reason", finish_reason(choice.ending)}};
  }

  Json whole_choices() override {
    Json list = Json::array();
    for (int index = 0; index < std::ssize(choices_); ++index) {
      list.push_back(take_choice(index));
    }
    return list;
  }

  std::vector<Prompt> prompts_;
  std::vector<Choice> choices_;  // The same number for each prompt, in the prompts' order.
  bool echoes_;
  bool scores_;
};

// Each token counts `weight` times toward kMaxTokensAndScores.
std::vector<Prompt> read_prompts(const ServedModel& model, const Field& body, int weight) {
  const Field field = body["prompt"];
  if (!field.is_text() && (!field.is_list() || field.json().empty())) {
    field.reject("must be a string, a list of token ids, or a list of either");
  }
  const bool is_batch = field.is_list() && !field.json().front().is_number();
  const bool adds_special = body["add_special_tokens"].flag_or(true);
  std::vector<Prompt> prompts;
  std::int64_t held = 0;
  for (const Field& entry : is_batch ? field.items() : std::vector{field}) {
    Prompt& prompt = prompts.emplace_back();
    prompt.tokens = entry.is_text() ? model.tokenizer.encode(entry.text(), adds_special)
                                    : token_ids(model, entry);
    require_fit(model, prompt.tokens);
    held += std::ssize(prompt.tokens) * weight;
    if (held > kMaxTokensAndScores) {
      field.reject(
          "has too many tokens for one request: send fewer prompts, or lower 'n' or 'logprobs'");
    }
    prompt.text = entry.is_text() ? entry.text() : text_of(model, prompt.tokens);
  }
  return prompts;
}

}  // namespace

Generation completions(const ServedModel& model, const Field& body) {
  refuse_constraints(body);
  if (!body["suffix"].text_or("").empty()) {
    body["suffix"].reject("is not supported: write the model's fill-in tokens in the prompt");
  }
  const int copies = read_copies(body);
  const std::optional<int> rivals =
      body["logprobs"] ? std::optional(body["logprobs"].integer(0, kMaxTopLogprobs)) : std::nullopt;
  const bool scores_prompt = rivals && body["echo"].flag_or(false);
  std::vector<Prompt> prompts =
      read_prompts(model, body, copies * (1 + (scores_prompt ? *rivals : 0)));
  std::vector<std::vector<TokenId>> tokens;
  std::ranges::transform(prompts, std::back_inserter(tokens), &Prompt::tokens);
  const Field limit = body["max_tokens"];
  const Field stop = body["stop"];
  Generation generation = raw_generation(model, body, {limit, stop}, tokens, copies);
  for (Request& choice : generation.choices) {
    choice.top_logprobs = rivals;
    choice.prompt_logprobs = scores_prompt;
  }
  generation.reply =
      std::make_unique<CompletionReply>(model, body, std::move(prompts), generation.choices);
  return generation;
}

}  // namespace moerun::server
