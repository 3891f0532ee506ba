// The APIs. Each reads the JSON of a request on a worker thread, and throws an Error for bad input.
#pragma once

#include "server/generation.h"

namespace moerun::server {

Generation chat_completions(const ApiRequest& request);
Generation completions(const ApiRequest& request);
Generation responses(const ApiRequest& request);
Generation messages(const ApiRequest& request);

// These need no engine, and return the answer.
Json count_message_tokens(const ApiRequest& request);
Json tokenize(const ApiRequest& request);
Json detokenize(const ApiRequest& request);

// And these have no request to read.
Json tokenizer_info(const ServedModel& model);
Json describe_model(const ServedModel& model);
Json list_models(const ServedModel& model);

}  // namespace moerun::server
