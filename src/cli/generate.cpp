#include <chrono>
#include <nlohmann/json.hpp>
#include <random>
#include <utility>

#include "base/fail.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "cli/setup.h"
#include "engine/engine.h"
#include "engine/generation_config.h"
#include "engine/reply_text.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace moerun::cli {
namespace {

using Clock = std::chrono::steady_clock;

std::string render_prompt(const GenerateOptions& options, const std::filesystem::path& folder) {
  Json request;
  if (options.system) {
    request["messages"].push_back({{"role", "system"}, {"content", *options.system}});
  }
  request["messages"].push_back({{"role", "user"}, {"content", options.prompt}});
  if (options.think) {
    request["chat_template_kwargs"]["enable_thinking"] = *options.think;
  }
  return ChatTemplate::load(folder, options.chat_template).render(request);
}

Request make_request(const GenerateOptions& options, const Setup& setup,
                     const Tokenizer& tokenizer) {
  GenerationConfig config = read_generation_config(
      setup.folder, [&](std::string_view text) { return tokenizer.find(text); });
  config.sampling.seed = std::random_device()();
  // A template writes the special tokens that open a prompt itself.
  std::vector<TokenId> prompt = options.raw
                                    ? tokenizer.encode(options.prompt, /*add_special=*/true)
                                    : tokenizer.encode(render_prompt(options, setup.folder));
  if (prompt.empty()) {
    fail("the prompt is empty");
  }
  check_token_ids(prompt, setup.model.vocab_size, (setup.folder / "tokenizer.json").string());
  return {.prompt = std::move(prompt),
          .sampling = options.sampling.applied_to(config.sampling),
          .max_tokens = options.max_tokens.value_or(kMaxContext),
          .stop_tokens = std::move(config.stop_tokens)};
}

struct Progress {
  Clock::time_point start = Clock::now();
  Clock::time_point first_token;
  Clock::time_point last_token;
  int tokens = 0;
  Finish finish = Finish::no;

  void record(const TokenEvent& event) {
    last_token = Clock::now();
    if (tokens++ == 0) {
      first_token = last_token;
    }
    finish = event.finish;
  }
};

// Prints the reply as it comes, until it ends or nobody wants more of it.
Progress stream_reply(Engine& engine, Request request, const Tokenizer& tokenizer,
                      const GenerateOptions& options) {
  ReplyText text(options.stops);
  // A raw reply continues the prompt's text, so its first space is a real one.
  bool drops_space = tokenizer.strips_leading_space() && !options.raw;
  bool has_reader = true;
  Progress progress;
  const RequestId id = engine.add(std::move(request));
  while (engine.busy()) {
    for (const TokenEvent& event : engine.advance().tokens) {
      require_finite(event);
      progress.record(event);
      if (event.finish != Finish::stop_token) {
        std::string_view bytes = tokenizer.bytes_of(event.token);
        if (std::exchange(drops_space, false) && bytes.starts_with(' ')) {
          bytes.remove_prefix(1);
        }
        has_reader = print(text.add(bytes));
      }
    }
    if (interrupted() || text.stopped() || !has_reader) {
      engine.cancel(id);
    }
  }
  print(text.finish() + "\n");
  return progress;
}

std::string rate_text(std::int64_t tokens, std::chrono::duration<double> elapsed) {
  const double rate = tokens == 0 ? 0 : static_cast<double>(tokens) / elapsed.count();
  return fmt::format("{}, {:.1f} tok/s", count_text(tokens, "token"), rate);
}

}  // namespace

int generate(const GenerateOptions& options) {
  const Setup setup(options.model);
  const Tokenizer tokenizer = Tokenizer::load(setup.folder);
  Request request = make_request(options, setup, tokenizer);
  const std::int64_t prompt_tokens = std::ssize(request.prompt);
  const Capacity capacity = setup.plan({.positions = {prompt_tokens},
                                        .growth = request.max_tokens - 1,
                                        .step_tokens = prompt_tokens});
  if (!setup.device.why_no_gpu.empty()) {
    tell(fmt::format("using the CPU: {}", setup.device.why_no_gpu));
  }
  const std::unique_ptr<Backend> backend = setup.load(capacity);
  Engine engine(*backend, setup.device.kind, capacity, setup.model);

  catch_interrupt();
  const Progress progress = stream_reply(engine, std::move(request), tokenizer, options);
  if (progress.finish == Finish::context) {
    tell(fmt::format("the reply filled the context of {} tokens", capacity.context));
  }
  if (progress.tokens == 0) {
    tell("interrupted during prefill");
    return 0;
  }
  // The prompt's last step gives the first token, so each later token is one decode step.
  tell(fmt::format("prefill: {}; decode: {}",
                   rate_text(prompt_tokens, progress.first_token - progress.start),
                   rate_text(progress.tokens - 1, progress.last_token - progress.first_token)));
  return 0;
}

}  // namespace moerun::cli
