#include "cli/speaker.h"

#include <chrono>
#include <nlohmann/json.hpp>
#include <random>

#include "base/fail.h"
#include "cli/console.h"
#include "cli/reply_view.h"

namespace moerun::cli {
namespace {

using Clock = std::chrono::steady_clock;

std::string rate_text(std::int64_t tokens, std::chrono::duration<double> elapsed) {
  const double rate = tokens == 0 ? 0 : static_cast<double>(tokens) / elapsed.count();
  return fmt::format("{}, {:.1f} tok/s", count_text(tokens, "token"), rate);
}

struct Progress {
  Clock::time_point start = Clock::now();
  Clock::time_point first_token;
  Clock::time_point last_token;
  int cached_tokens = 0;
  int tokens = 0;
  Finish finish = Finish::no;

  void record(const TokenEvent& event) {
    last_token = Clock::now();
    if (tokens++ == 0) {
      first_token = last_token;
    }
    finish = event.finish;
  }

  [[nodiscard]] std::string rates(std::int64_t prompt_tokens) const {
    const std::string cached =
        cached_tokens == 0 ? "" : fmt::format("cached: {}; ", count_text(cached_tokens, "token"));
    // The prompt's last step gives the first token, so each later token is one decode step.
    return fmt::format("{}prefill: {}; decode: {}", cached,
                       rate_text(prompt_tokens - cached_tokens, first_token - start),
                       rate_text(tokens - 1, last_token - first_token));
  }
};

Json& add_message(Json& request, const char* role, const std::string& content) {
  Json& message = request["messages"].emplace_back();
  message["role"] = role;
  message["content"] = content;
  return message;
}

}  // namespace

Speaker::Speaker(const ChatOptions& options, bool is_raw)
    : options_(options),
      setup_(options.model),
      tokenizer_(Tokenizer::load(setup_.folder)),
      config_(read_generation_config(
          setup_.folder, [&](std::string_view text) { return tokenizer_.find(text); })) {
  if (!is_raw) {
    format_ = ChatFormat::load(setup_.folder, tokenizer_, options.chat_template);
  }
}

ChatPrompt Speaker::prompt_for(const std::vector<Turn>& turns) const {
  Json request;
  if (options_.think) {
    request["chat_template_kwargs"]["enable_thinking"] = *options_.think;
  }
  if (options_.system) {
    add_message(request, "system", *options_.system);
  }
  for (std::size_t index = 0; index < turns.size(); ++index) {
    Json& message =
        add_message(request, index % 2 == 0 ? "user" : "assistant", turns[index].content);
    message["reasoning_content"] = turns[index].reasoning;
  }
  return checked(format_->prompt(request));
}

ChatPrompt Speaker::raw_prompt(const std::string& text) const {
  ChatPrompt prompt;
  prompt.tokens = tokenizer_.encode(text, /*add_special=*/true);
  if (prompt.tokens.empty()) {
    fail("the prompt is empty");
  }
  return checked(std::move(prompt));
}

ChatPrompt Speaker::checked(ChatPrompt prompt) const {
  check_token_ids(prompt.tokens, setup_.model.vocab_size,
                  (setup_.folder / "tokenizer.json").string());
  return prompt;
}

int Speaker::load(const Demand& demand) {
  const Capacity capacity = setup_.plan(demand);
  if (!setup_.device.why_no_gpu.empty()) {
    tell(fmt::format("using the CPU: {}", setup_.device.why_no_gpu));
  }
  backend_ = setup_.load(capacity);
  engine_.emplace(*backend_, setup_.device.kind, capacity, setup_.model, /*parallel=*/1);
  reuses_prefixes_ = demand.parallel > 0;
  context_ = capacity.context;
  return context_;
}

Request Speaker::make_request(const ChatPrompt& prompt) const {
  SamplingRule sampling = config_.sampling;
  sampling.seed = std::random_device()();
  Request request;
  request.prompt = prompt.tokens;
  request.sampling = options_.sampling.applied_to(sampling);
  request.max_tokens = options_.max_tokens.value_or(kMaxContext);
  request.stop_tokens = config_.stop_tokens;
  std::ranges::copy(prompt.stop_tokens, std::back_inserter(request.stop_tokens));
  if (reuses_prefixes_) {
    request.reuse_prefix = true;
    request.snapshot_positions = prompt.snapshots;
  }
  return request;
}

std::optional<Turn> Speaker::reply_to(const ChatPrompt& prompt) {
  ReplyParser parser(tokenizer_, prompt.reply, options_.stops);
  ReplyView view;
  Turn turn;
  const auto take = [&](const std::vector<ReplyEvent>& events) {
    view.show(events);
    for (const ReplyEvent& event : events) {
      (event.kind == ReplyEvent::Kind::reasoning ? turn.reasoning : turn.content) += event.text;
    }
  };
  Progress progress;
  const RequestId id = engine_->add(make_request(prompt));
  while (engine_->busy()) {
    const Events events = engine_->advance();
    for (const StartEvent& event : events.started) {
      progress.cached_tokens = event.cached_tokens;
    }
    for (const TokenEvent& event : events.tokens) {
      require_finite(event);
      progress.record(event);
      if (event.finish != Finish::stop_token) {
        take(parser.add(event.token));
      }
    }
    if (interrupted() || parser.stopped() || !view.has_reader()) {
      engine_->cancel(id);
    }
  }
  take(parser.finish());
  view.finish();
  has_reader_ = view.has_reader();

  if (progress.tokens == 0) {
    tell("interrupted during prefill");
    return std::nullopt;
  }
  if (progress.finish == Finish::context) {
    tell(fmt::format("the reply filled the context of {} tokens", context_));
  }
  tell(progress.rates(std::ssize(prompt.tokens)));
  return turn;
}

}  // namespace moerun::cli
