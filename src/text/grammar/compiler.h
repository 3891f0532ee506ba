// Compiles grammars for a vocabulary, and follows replies through them. All of it is xgrammar's
// work.
#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "text/grammar/reply_grammar.h"

namespace moerun {

// Times are those that the thread computes, so they do not depend on what else runs.
inline constexpr std::chrono::seconds kMaxCompileTime{10};
inline constexpr std::size_t kMaxCompiledBytes = 64 << 20;
inline constexpr std::size_t kCachedGrammarBytes = 256 << 20;

struct CompiledGrammar;

// Follows one reply. It never throws: where it cannot go on, it accepts no token.
class GrammarMatcher {
 public:
  explicit GrammarMatcher(std::shared_ptr<const CompiledGrammar> grammar);
  ~GrammarMatcher();
  GrammarMatcher(const GrammarMatcher&) = delete;
  GrammarMatcher& operator=(const GrammarMatcher&) = delete;

  // Sets bit t % 32 of word t / 32 if token t may come next. If none may, it sets all.
  void fill_mask(std::span<std::uint32_t> mask);
  bool accept(TokenId token);
  void take_back(int tokens);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// Safe to share among threads.
class GrammarCompiler {
 public:
  // A whole reply is followed by one of the stop tokens, of which there is one at least.
  GrammarCompiler(Tokenizer tokenizer, int vocab_size, std::vector<TokenId> stop_tokens);
  ~GrammarCompiler();
  GrammarCompiler(const GrammarCompiler&) = delete;
  GrammarCompiler& operator=(const GrammarCompiler&) = delete;

  [[nodiscard]] const std::vector<TokenId>& stop_tokens() const;

  // Whether `compile` would return at once. Callers share results only if their scopes are equal.
  [[nodiscard]] bool has(const ReplyGrammar& grammar, std::string_view scope) const;

  // On the calling thread, which it checks for an interruption. Throws a FieldError if the grammar
  // is invalid or past a limit.
  [[nodiscard]] std::shared_ptr<const CompiledGrammar> compile(const ReplyGrammar& grammar,
                                                               std::string_view scope) const;

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

}  // namespace moerun
