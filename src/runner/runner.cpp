#include "runner/runner.h"

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/interruption.h"
#include "text/grammar/compiler.h"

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

class GrammarConstraint final : public Constraint {
 public:
  explicit GrammarConstraint(std::shared_ptr<const CompiledGrammar> grammar)
      : matcher_(std::move(grammar)) {}

  void fill_mask(std::span<MaskWord> mask) override { matcher_.fill_mask(mask); }
  bool accept(TokenId token) override { return matcher_.accept(token); }
  void take_back(int tokens) override { matcher_.take_back(tokens); }

 private:
  GrammarMatcher matcher_;
};

// Those that can end a constrained reply. A model that has none lends its last token.
std::vector<TokenId> closing_tokens(const ModelText& text, int vocab_size) {
  std::vector<TokenId> tokens = text.config.stop_tokens;
  if (text.chat) {
    std::ranges::copy(text.chat->stop_tokens(), std::back_inserter(tokens));
  }
  std::erase_if(tokens, [&](TokenId token) { return token < 0 || token >= vocab_size; });
  return tokens.empty() ? std::vector{vocab_size - 1} : tokens;
}

}  // namespace

Runner::Runner(const ModelOptions& options, const std::optional<std::string>& chat_template,
               Teller tell)
    : setup_(options, std::move(tell)),
      text_(std::make_shared<ModelText>(setup_, chat_template)),
      grammars_(
          std::make_shared<GrammarCompiler>(text_->tokenizer, setup_.model.vocab_size,
                                            closing_tokens(*text_, setup_.model.vocab_size))) {}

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

void Runner::constrain(ChatPrompt& prompt, const ReplyDemand& demand) const {
  prompt.grammar =
      blaming_caller([&] { return make_reply_grammar(demand, prompt.reply, text_->tokenizer); });
  prompt.reply.has_exact_calls = demand.binds_content();
}

void Runner::constrain_answer(ChatPrompt& prompt, std::string_view schema,
                              const std::string& name) const {
  const Json parsed = blaming_caller([&] { return parse_json(schema, name); });
  constrain(prompt, {.answer = {{ReplyDemand::Form::schema, Field(parsed, "", name)}}});
}

ChatPrompt Runner::library_prompt(std::string_view request,
                                  const std::optional<std::string>& schema) const {
  const Json chat = blaming_caller([&] { return parse_json(request, "the request"); });
  const Json answer = blaming_caller([&] { return parse_json(schema.value_or("{}"), "schema"); });
  ChatPrompt prompt = chat_prompt(chat);
  ReplyDemand demand;
  blaming_caller([&] {
    const Field fields(chat);
    demand.read_format(fields["response_format"]);
    demand.read_functions(fields["tools"]);
    demand.read_tool_choice(fields["tool_choice"]);
    if (schema) {
      demand.set_answer({ReplyDemand::Form::schema, Field(answer, "", "schema")});
    }
  });
  constrain(prompt, demand);
  return prompt;
}

bool Runner::must_compile(const ChatPrompt& prompt, const ReplyOptions& options) const {
  return prompt.grammar && !grammars_->has(*prompt.grammar, options.cache_scope);
}

void Runner::check_prompt(std::span<const TokenId> tokens) const {
  blaming_caller([&] { moerun::check_prompt(tokens, context(), setup_.model.vocab_size); });
}

Request Runner::request_for(const ChatPrompt& prompt, const ReplyOptions& options) const {
  check_prompt(prompt.tokens);
  Request request;
  request.prompt = prompt.tokens;
  request.max_tokens = options.keeps_tokens ? options.max_tokens.value_or(kMaxContext) : 1;
  request.stop_tokens = options.stop_tokens;
  if (!options.ignores_eos) {
    for (const auto* tokens : {&text_->config.stop_tokens, &prompt.stop_tokens}) {
      std::ranges::copy(*tokens, std::back_inserter(request.stop_tokens));
    }
  }
  request.min_tokens = options.min_tokens;
  request.biases = options.biases;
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
  std::shared_ptr<const CompiledGrammar> grammar;
  if (const ReplyGrammar* source = prompts.front().grammar.get()) {
    grammar = blaming_caller([&] { return grammars_->compile(*source, options.cache_scope); });
  }
  std::vector<Request> choices;
  for (const ChatPrompt& prompt : prompts) {
    Request request = request_for(prompt, options);
    request.sampling = rule;
    if (grammar) {
      request.make_constraint = [grammar] { return std::make_unique<GrammarConstraint>(grammar); };
      std::ranges::copy(grammars_->stop_tokens(), std::back_inserter(request.stop_tokens));
    }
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
