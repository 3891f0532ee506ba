// The one request that every API translates into, and the parts of reading it that they share.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_field.h"
#include "server/json.h"
#include "server/refused_fields.h"
#include "server/reply.h"
#include "server/request_memory.h"
#include "server/served_model.h"

namespace moerun::server {

// A request, while a worker reads it.
struct ApiRequest {
  const ServedModel& model;
  Field body;
  std::size_t key = 0;  // Which of the server's.
  Reservation& memory;

  // Reserves that many more bytes, as `reserve` does. Throws Interrupted if the client has left.
  void need(std::size_t bytes) const;
};

struct Generation {
  std::vector<ChatPrompt> prompts;
  ReplyOptions options;
  std::unique_ptr<Reply> reply{};
  std::optional<ApiError> refusal{};  // To be told in the stream, in place of any choice.
};

constexpr int kMaxChoices = 1024;

// The request's choices over the server's flags. Each API's names for the limit and the stop
// strings count in all of them, and `limit_name` first.
ReplyOptions read_options(const ApiRequest& request, std::string_view limit_name);

// Throws an ApiError if the prompt is empty, or longer than the context.
void require_fit(const ServedModel& model, const std::vector<TokenId>& prompt);

// Throws the same error, with an estimate, if these parts of a prompt are far too long for the
// context. It tokenizes little more than a context of them.
void require_room_for(const ServedModel& model, const std::vector<std::string_view>& texts);

std::vector<TokenId> tokenize_text(const ApiRequest& request, const std::string& text);

std::vector<TokenId> token_ids(const ServedModel& model, const Field& list);

// Without the space that SentencePiece puts first. It need not be valid UTF-8.
std::string text_of(const ApiRequest& request, const std::vector<TokenId>& tokens);

}  // namespace moerun::server
