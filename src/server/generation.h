// The one request that every API translates into, and the parts of reading it that they share.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_field.h"
#include "engine/request.h"
#include "server/json.h"
#include "server/reply.h"
#include "server/served_model.h"

namespace moerun::server {

struct Generation {
  std::vector<Request> choices;
  ReplyFormat format;
  std::vector<std::string> stops;
  std::int64_t prompt_tokens = 0;  // Each prompt counts once, however many choices it has.
  int copies = 1;                  // The choices of each prompt, which stand together.
  bool keeps_tokens = true;        // False for a limit of 0, where the engine still draws one.
  bool ends_at_first_call = false;
  std::unique_ptr<Reply> reply;
  std::optional<ApiError> refusal;  // To be told in the stream, in place of any choice.
};

// The fields that APIs name differently.
struct ReplyBounds {
  Field max_tokens;
  Field stop;
};

// The end of the complaint about a field that asks for a certain form of output.
constexpr std::string_view kUnconstrained = "is not supported: output cannot be constrained yet";

// Throws an ApiError if the prompt is empty, or longer than the context.
void require_fit(const ServedModel& model, const std::vector<TokenId>& prompt);

// `copies` choices for each prompt, with the request's sampling. Every prompt fits.
Generation raw_generation(const ServedModel& model, const Field& body, const ReplyBounds& bounds,
                          const std::vector<std::vector<TokenId>>& prompts, int copies);

// The prompt of a conversation in the form that ChatFormat reads, with the server's defaults.
ChatPrompt chat_prompt(const ServedModel& model, Json conversation);

Generation chat_generation(const ServedModel& model, const Field& body, const ReplyBounds& bounds,
                           const ChatPrompt& prompt, int copies = 1);

// Whether a `tool_choice`, given as a word or as an object with a type, lets the model call tools.
// Throws an ApiError if it forces a call.
bool allows_tools(const Field& tool_choice);

// Throws a FieldError if an object's type asks for a format other than text.
void require_plain_text(const Field& format);

// Pieces of a conversation, as ChatFormat reads them.
Json text_part(const std::string& text);
Json function_tool(const std::string& name, const std::string& description, const Json& schema);
Json function_call(const std::string& id, const std::string& name, const Json& arguments);
Json tool_message(const std::string& call_id, Json content);

std::vector<TokenId> token_ids(const ServedModel& model, const Field& list);

// Valid UTF-8, without the space that SentencePiece puts first.
std::string text_of(const ServedModel& model, const std::vector<TokenId>& tokens);

}  // namespace moerun::server
