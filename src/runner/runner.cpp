#include "runner/runner.h"

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/interruption.h"

namespace moerun {
namespace {

bool has_system_message(const Field& messages) {
  return std::ranges::any_of(messages.items(), [](const Field& message) {
    return message["role"].text() == "system" || message["role"].text() == "developer";
  });
}

void add_defaults(Json& request, const ConversationOptions& defaults) {
  const Field fields(request);
  if (defaults.system && fields["messages"] && !has_system_message(fields["messages"])) {
    Json& messages = request["messages"];
    messages.insert(messages.begin(), Json{{"role", "system"}, {"content", *defaults.system}});
  }
  if (defaults.think && !fields["reasoning_effort"] &&
      !fields["chat_template_kwargs"]["enable_thinking"]) {
    request["chat_template_kwargs"]["enable_thinking"] = *defaults.think;
  }
}

}  // namespace

Runner::Runner(const ModelOptions& options, const std::optional<std::string>& chat_template,
               Teller tell)
    : setup_(options, std::move(tell)), text_(std::make_shared<ModelText>(setup_, chat_template)) {}

Runner Runner::open(const ModelOptions& options, const std::optional<std::string>& chat_template,
                    int parallel) {
  check_options(options, parallel);
  Runner runner(options, chat_template, [](std::string_view /*line*/) {});
  runner.load(serving_demand(parallel));
  return runner;
}

void Runner::load(const Demand& demand) {
  auto [capacity, backend] = setup_.load(demand);
  auto engine = std::make_unique<Engine>(
      *backend, setup_.device.kind, capacity, setup_.model, std::max(demand.parallel, 1),
      draft_setting(setup_.options.draft, setup_.device.kind, capacity, setup_.model));
  run_on({std::move(backend), std::move(engine)}, capacity, demand);
}

void Runner::run_on(LoadedEngine loaded, const Capacity& capacity, const Demand& demand) {
  engine_ = std::make_shared<SharedEngine>(std::move(loaded));
  capacity_ = capacity;
  parallel_ = std::clamp(demand.parallel, 1, capacity.slots);
  reuses_prefixes_ = demand.parallel > 0;
}

std::vector<TokenId> Runner::tokenize(std::string_view text, bool add_special) const {
  return blaming_caller([&] { return text_->tokenizer.encode(text, add_special); });
}

std::string Runner::detokenize(std::span<const TokenId> tokens) const {
  blaming_caller([&] { check_token_ids(tokens, setup_.model.vocab_size, "the list"); });
  return text_->tokenizer.decode(tokens);
}

void Runner::require_template() const {
  if (!text_->chat) {
    throw Error(text_->why_no_chat);
  }
}

ChatPrompt Runner::chat_prompt(Json request, const ConversationOptions& defaults) const {
  require_template();
  return checked(blaming_caller([&] {
    add_defaults(request, defaults);
    return text_->chat->prompt(request);
  }));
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
                  setup_.checkpoint.place_of("tokenizer.json"));
  return prompt;
}

void Runner::check_prompt(std::span<const TokenId> tokens) const {
  blaming_caller([&] { moerun::check_prompt(tokens, context(), setup_.model.vocab_size); });
}

Request Runner::request_for(const ChatPrompt& prompt, const ReplyOptions& options) const {
  check_prompt(prompt.tokens);
  Request request;
  request.prompt = prompt.tokens;
  request.max_tokens = options.keeps_tokens ? options.max_tokens.value_or(kMaxContext) : 1;
  for (const auto* tokens :
       {&text_->config.stop_tokens, &prompt.stop_tokens, &options.stop_tokens}) {
    std::ranges::copy(*tokens, std::back_inserter(request.stop_tokens));
  }
  request.top_logprobs = options.top_logprobs;
  request.prompt_logprobs = options.prompt_logprobs;
  if (reuses_prefixes_) {
    request.reuse_prefix = true;
    request.cache_scope = options.cache_scope;
    request.message_ends = text_->branch_points(prompt);
    request.snapshot_positions = prompt.snapshots;
  }
  return request;
}

ReplyStream Runner::reply(std::span<const ChatPrompt> prompts, const ReplyOptions& options) const {
  check_options(options);
  const SamplingRule rule = text_->sampling(options.sampling);
  std::vector<Request> choices;
  for (const ChatPrompt& prompt : prompts) {
    Request request = request_for(prompt, options);
    request.sampling = rule;
    for (int copy = 0; copy < options.copies; ++copy) {
      choices.emplace_back(request).sampling.seed += copy;
    }
  }
  return {engine_, text_, std::move(choices), prompts.front().reply, options};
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
  RunningRequest running(engine_, {std::move(request)});
  while (!running.has_tokens()) {
    check_interruption();
    running.step();
  }
  const Events events = running.take().events;
  require_finite(events.tokens.front());
  if (logprobs != nullptr) {
    std::ranges::transform(events.tokens.front().prompt_logprobs, logprobs, &Logprobs::chosen);
  }
}

}  // namespace moerun
