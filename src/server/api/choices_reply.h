// What OpenAI's completions and chat completions share: an envelope around a list of choices.
#pragma once

#include <nlohmann/json.hpp>
#include <string>
#include <utility>

#include "server/generation.h"

namespace moerun::server {

constexpr int kMaxTopLogprobs = 20;
constexpr int kMaxCopies = 16;

// The choices that a request wants of each prompt.
inline int read_copies(const Field& body) {
  return body["n"] ? body["n"].integer(1, kMaxCopies) : 1;
}

inline void refuse_constraints(const Field& body) {
  require_plain_text(body["response_format"]);
  if (const Field schema = body["guided_json"]) {
    schema.reject(kUnconstrained);
  }
}

class ChoicesReply : public Reply {
 public:
  void end() override {
    if (!streams() || includes_usage_) {
      Json last = envelope(streams() ? Json::array() : whole_choices());
      last["usage"] = {{"prompt_tokens", usage.prompt},
                       {"completion_tokens", usage.completion},
                       {"total_tokens", usage.prompt + usage.completion},
                       {"prompt_tokens_details", {{"cached_tokens", usage.cached}}}};
      send_data(last);
      send_whole(last);
    }
    send_done();
  }

 protected:
  struct Names {
    const char* id_prefix;
    const char* whole;
    const char* chunk;
  };

  ChoicesReply(const ServedModel& model, const Field& body, const Names& names)
      : Reply(Dialect::openai, body["stream"].flag_or(false)),
        model_(model),
        includes_usage_(body["stream_options"]["include_usage"].flag_or(false)),
        id_(new_id(names.id_prefix)),
        object_(streams() ? names.chunk : names.whole) {}

  virtual Json whole_choices() = 0;

  void send_choice(Json choice) { send_data(envelope(Json::array({std::move(choice)}))); }

  static Json finish_reason(std::optional<Ending> ending) {
    if (!ending) {
      return nullptr;
    }
    if (ending == Ending::tool_calls) {
      return "tool_calls";
    }
    return ending == Ending::length ? "length" : "stop";
  }

  [[nodiscard]] std::string_view bytes_of(TokenId token) const {
    return model_.tokenizer.bytes_of(model_.shown(token));
  }

 private:
  [[nodiscard]] Json envelope(Json choices) const {
    return {{"id", id_},
            {"object", object_},
            {"created", created_},
            {"model", model_.name},
            {"choices", std::move(choices)}};
  }

  const ServedModel& model_;
  bool includes_usage_;
  std::string id_;
  const char* object_;
  std::int64_t created_ = unix_time();
};

}  // namespace moerun::server
