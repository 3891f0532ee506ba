// What a client may ask about the model and its tokenizer.
#include <nlohmann/json.hpp>

#include "server/api/api.h"

namespace moerun::server {

Json tokenize(const ApiRequest& request) {
  // A value in a list, and its digits in a string that grows.
  constexpr std::size_t kWrittenIdBytes = 40;
  const std::vector<TokenId> tokens = tokenize_text(request, request.body["prompt"].text());
  request.need(tokens.size() * kWrittenIdBytes);
  Json answer = {{"count", tokens.size()}, {"max_model_len", request.model.runner.context()}};
  answer["tokens"] = tokens;
  return answer;
}

Json detokenize(const ApiRequest& request) {
  Json answer;
  answer["prompt"] = text_of(request, token_ids(request.model, request.body["tokens"]));
  return answer;
}

Json tokenizer_info(const ServedModel& model) {
  const std::optional<ChatFormat>& chat = model.runner.text().chat;
  return {{"eos_token", model.eos_token ? Json(*model.eos_token) : Json()},
          {"bos_token", model.bos_token ? Json(*model.bos_token) : Json()},
          {"chat_template", chat ? Json(chat->source()) : Json()}};
}

// With the fields of OpenAI's model, and then those of Anthropic's.
Json describe_model(const ServedModel& model) {
  static const std::int64_t created = unix_time();
  return {{"id", model.name()},
          {"object", "model"},
          {"created", created},
          {"owned_by", "moerun"},
          {"max_model_len", model.runner.context()},
          {"type", "model"},
          {"display_name", model.name()},
          {"created_at", utc_text(created)},
          {"lifecycle", "active"},
          {"max_input_tokens", model.runner.context()}};
}

Json list_models(const ServedModel& model) {
  return {{"object", "list"},
          {"data", Json::array({describe_model(model)})},
          {"has_more", false},
          {"first_id", model.name()},
          {"last_id", model.name()}};
}

}  // namespace moerun::server
