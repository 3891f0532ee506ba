// What a client may ask about the model and its tokenizer.
#include <nlohmann/json.hpp>

#include "server/api/api.h"

namespace moerun::server {

Json tokenize(const ServedModel& model, const Field& body) {
  const std::vector<TokenId> tokens =
      model.tokenizer.encode(body["prompt"].text(), body["add_special_tokens"].flag_or(true));
  return {{"tokens", tokens}, {"count", tokens.size()}, {"max_model_len", model.context}};
}

Json detokenize(const ServedModel& model, const Field& body) {
  const std::string text = text_of(model, token_ids(model, body["tokens"]));
  return {{"prompt", text}};
}

Json tokenizer_info(const ServedModel& model) {
  return {{"eos_token", model.eos_token ? Json(*model.eos_token) : Json()},
          {"bos_token", model.bos_token ? Json(*model.bos_token) : Json()},
          {"chat_template", model.chat ? Json(model.chat->source()) : Json()}};
}

Json describe_model(const ServedModel& model) {
  static const std::int64_t created = unix_time();
  return {{"id", model.name},
          {"object", "model"},
          {"created", created},
          {"owned_by", "moerun"},
          {"max_model_len", model.context}};
}

Json list_models(const ServedModel& model) {
  return {{"object", "list"}, {"data", Json::array({describe_model(model)})}};
}

}  // namespace moerun::server
