// The APIs. Each reads the JSON of a request on a worker thread, and throws an Error for bad input.
#pragma once

#include <string>

#include "server/generation.h"

namespace moerun::server {

Generation chat_completions(const ServedModel& model, const Field& body);
Generation completions(const ServedModel& model, const Field& body);
Generation responses(const ServedModel& model, const Field& body);
Generation messages(const ServedModel& model, const Field& body);

// These need no engine, and return the answer.
Json count_message_tokens(const ServedModel& model, const Field& body);
Json tokenize(const ServedModel& model, const Field& body);
Json detokenize(const ServedModel& model, const Field& body);

// And these have no request to read.
Json tokenizer_info(const ServedModel& model);
Json describe_model(const ServedModel& model);
Json list_models(const ServedModel& model);

}  // namespace moerun::server
