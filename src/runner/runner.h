// A checkpoint with its tokenizer and its engine: text goes in, and replies come out.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runner/model_text.h"
#include "runner/options.h"
#include "runner/reply_stream.h"
#include "runner/setup.h"

namespace moerun {

class GrammarCompiler;
struct ReplyDemand;

// The one path from a request to a reply, for the server, the commands and the libraries.
//
// Once it is loaded, any number of threads may use it. Its methods throw a BadArgument for what the
// caller got wrong.
class Runner {
 public:
  // Reads all but the weights. `chat_template` is a file that replaces the model's.
  Runner(const ModelOptions& options, const std::optional<std::string>& chat_template, Teller tell);

  // For a library: checked, loaded in silence, and with room for `parallel` replies at once.
  static Runner open(const ModelOptions& options, const std::optional<std::string>& chat_template,
                     int parallel);

  // Loads the weights, which all but prompts and tokens need.
  void load(const Demand& demand);

  // In place of `load`, takes an engine that was made for this capacity and demand.
  void run_on(LoadedEngine loaded, const Capacity& capacity, const Demand& demand);

  [[nodiscard]] const Setup& setup() const { return setup_; }
  [[nodiscard]] const ModelText& text() const { return *text_; }
  [[nodiscard]] const SamplingRule& default_sampling() const { return text_->config.sampling; }
  [[nodiscard]] const Capacity& capacity() const { return capacity_; }
  [[nodiscard]] int context() const { return capacity_.context; }
  [[nodiscard]] int parallel() const { return parallel_; }
  [[nodiscard]] SharedEngine& engine() const { return *engine_; }

  [[nodiscard]] std::vector<TokenId> tokenize(std::string_view text, bool add_special) const;

  // The bytes of a whole text, which need not be valid UTF-8.
  [[nodiscard]] std::string detokenize(std::span<const TokenId> tokens) const;

  // Throws the Error that says why the model cannot chat, if it cannot.
  void require_template() const;

  // `request` is as for ChatFormat::prompt. Where it has no system message, or says nothing of
  // thinking, the defaults do.
  [[nodiscard]] ChatPrompt chat_prompt(Json request,
                                       const ConversationOptions& defaults = {}) const;
  [[nodiscard]] ChatPrompt raw_prompt(std::string_view text) const;

  // Holds the reply to the demand. The grammar is compiled later, by `reply`.
  void constrain(ChatPrompt& prompt, const ReplyDemand& demand) const;

  // Holds its answer to a schema in JSON, which errors call `name`.
  void constrain_answer(ChatPrompt& prompt, std::string_view schema, const std::string& name) const;

  // The prompt of a chat request in JSON, held to its `tool_choice`, its strict tools, and its
  // `response_format` or the schema.
  [[nodiscard]] ChatPrompt library_prompt(std::string_view request,
                                          const std::optional<std::string>& schema) const;

  // Whether `reply` has a grammar to compile first, which may take seconds.
  [[nodiscard]] bool must_compile(const ChatPrompt& prompt, const ReplyOptions& options) const;

  // Throws unless these tokens can run.
  void check_prompt(std::span<const TokenId> tokens) const;

  // Queues the reply, which may outlive the runner. The choices of each prompt stand together, and
  // all are read in the first prompt's format, and follow its grammar.
  [[nodiscard]] ReplyStream reply(std::span<const ChatPrompt> prompts,
                                  const ReplyOptions& options) const;
  [[nodiscard]] ReplyStream reply(const ChatPrompt& prompt, const ReplyOptions& options) const {
    return reply({&prompt, 1}, options);
  }

  // Writes the log-probability of each token but the first, and the [tokens, vocab_size] logits
  // that follow each token. Either may be null. Checks for an interruption between steps.
  void score(std::span<const TokenId> tokens, float* logprobs, float* logits) const;

 private:
  [[nodiscard]] ChatPrompt checked(ChatPrompt prompt) const;
  [[nodiscard]] Request request_for(const ChatPrompt& prompt, const ReplyOptions& options) const;

  Setup setup_;
  std::shared_ptr<const ModelText> text_;
  std::shared_ptr<const GrammarCompiler> grammars_;
  Capacity capacity_;
  int parallel_ = 1;
  bool reuses_prefixes_ = false;
  std::shared_ptr<SharedEngine> engine_;
};

}  // namespace moerun
