#include "runner/runner.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/interruption.h"

namespace moerun {

Runner::Runner(const ModelOptions& options, const std::optional<std::string>& chat_template,
               Teller tell)
    : setup_(options, std::move(tell)), text_(setup_, chat_template) {}

Runner Runner::open(const ModelOptions& options, const std::optional<std::string>& chat_template,
                    int parallel) {
  check_options(options, parallel);
  Runner runner(options, chat_template, [](std::string_view /*line*/) {});
  runner.load(serving_demand(parallel));
  return runner;
}

void Runner::load(const Demand& demand) {
  const Capacity capacity = setup_.plan(demand);
  engine_ =
      std::make_shared<SharedEngine>(setup_.load_engine(capacity, std::max(demand.parallel, 1)));
  reuses_prefixes_ = demand.parallel > 0;
  context_ = capacity.context;
}

std::vector<TokenId> Runner::tokenize(std::string_view text, bool add_special) const {
  return blaming_caller([&] { return text_.tokenizer.encode(text, add_special); });
}

std::string Runner::detokenize(std::span<const TokenId> tokens) const {
  blaming_caller([&] { check_token_ids(tokens, setup_.model.vocab_size, "the list"); });
  return text_.tokenizer.decode(tokens);
}

void Runner::require_template() const {
  if (!text_.chat) {
    throw Error(text_.why_no_chat);
  }
}

ChatPrompt Runner::chat_prompt(const Json& request) const {
  require_template();
  return checked(blaming_caller([&] { return text_.chat->prompt(request); }));
}

ChatPrompt Runner::raw_prompt(std::string_view text) const {
  ChatPrompt prompt;
  prompt.tokens = tokenize(text, /*add_special=*/true);
  if (prompt.tokens.empty()) {
    throw BadArgument("the prompt is empty");
  }
  return checked(std::move(prompt));
}

ChatPrompt Runner::checked(ChatPrompt prompt) const {
  check_token_ids(prompt.tokens, setup_.model.vocab_size,
                  (setup_.folder / "tokenizer.json").string());
  return prompt;
}

void Runner::check_prompt(std::span<const TokenId> tokens) const {
  blaming_caller([&] { moerun::check_prompt(tokens, context_, setup_.model.vocab_size); });
}

ReplyStream Runner::reply(const ChatPrompt& prompt, const ReplyOptions& options) const {
  check_options(options);
  check_prompt(prompt.tokens);
  Request request;
  request.prompt = prompt.tokens;
  request.sampling = text_.sampling(options.sampling);
  request.max_tokens = options.max_tokens.value_or(kMaxContext);
  request.stop_tokens = text_.config.stop_tokens;
  std::ranges::copy(prompt.stop_tokens, std::back_inserter(request.stop_tokens));
  if (reuses_prefixes_) {
    request.reuse_prefix = true;
    request.snapshot_positions = prompt.snapshots;
  }
  return {engine_, std::move(request), ReplyParser(text_.tokenizer, prompt.reply, options.stops)};
}

void Runner::score(std::span<const TokenId> tokens, float* logprobs, float* logits) const {
  check_prompt(tokens);
  Request request;
  request.prompt.assign(tokens.begin(), tokens.end());
  request.max_tokens = 1;
  request.prompt_logprobs = true;
  if (logits != nullptr) {
    request.read_prompt_logits = [logits](int position, std::span<const float> row) {
      std::ranges::copy(row, logits + position * row.size());
    };
  }
  RunningRequest running(engine_, std::move(request));
  Events events;
  while (events.tokens.empty()) {
    check_interruption();
    events = running.poll();
  }
  require_finite(events.tokens.front());
  if (logprobs != nullptr) {
    std::ranges::transform(events.tokens.front().prompt_logprobs, logprobs, &Logprobs::chosen);
  }
}

}  // namespace moerun
