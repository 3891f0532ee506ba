#include "text/grammar/compiler.h"

#include <compiled_grammar_impl.h>
#include <grammar_impl.h>
#include <xgrammar/xgrammar.h>

#include <algorithm>
#include <ctime>
#include <list>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "base/interruption.h"
#include "text/grammar/automata.h"
#include "text/grammar/rules.h"

namespace xgrammar {

void LogFatalImpl(const std::string& /*file*/, int /*line*/, const std::string& message) {
  throw moerun::Error(message);
}

void LogMessageImpl(const std::string& /*file*/, int /*line*/, int /*level*/,
                    const std::string& /*message*/) {}

// After each mask, xgrammar would walk the whole grammar in PopulateRepeatInteriorBitsets. The
// build sends that call here, and make_masks makes it once.
// NOLINTNEXTLINE(misc-use-internal-linkage)
void PopulateBitsetsLater(const Grammar& /*grammar*/, const TokenizerInfo& /*vocabulary*/,
                          decltype(CompiledGrammar::Impl::adaptive_token_mask_cache)* /*masks*/) {}

}  // namespace xgrammar

namespace moerun {

struct CompiledGrammar {
  xgrammar::CompiledGrammar grammar;
  std::size_t bytes = 0;
};

namespace {

using Duration = std::chrono::nanoseconds;

// An ambiguous grammar makes each mask slower than the last, and every other reply waits for it.
constexpr std::chrono::seconds kMatchingTimeAtStart{1};
constexpr std::chrono::milliseconds kMatchingTimeOfToken{20};

constexpr int kMostCopies = 256;  // That xgrammar makes of what repeats.
constexpr std::int64_t kMaxGrowth = 1'000'000;

constexpr std::size_t kMaxMessageBytes = 300;

Duration thread_time() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return std::chrono::seconds(now.tv_sec) + Duration(now.tv_nsec);
}

void check_time(Duration deadline) {
  check_interruption();
  if (thread_time() > deadline) {
    fail("it takes more than {} seconds", kMaxCompileTime.count());
  }
}

std::size_t bytes_of(const xgrammar::AdaptiveTokenMask& mask) {
  return sizeof mask + MemorySize(mask);
}

using Expression = xgrammar::Grammar::Impl::GrammarExpr;
using Kind = xgrammar::Grammar::Impl::GrammarExprType;

// Of its own text. A rule that refers to another is never copied, and has none.
std::int64_t copied_size(const xgrammar::Grammar& grammar, int rule) {
  const Expression body = grammar->GetGrammarExpr(grammar->GetRule(rule).body_expr_id);
  std::int64_t size = 0;
  for (int way = 0; body.type == Kind::kChoices && way < body.size(); ++way) {
    for (const int id : grammar->GetGrammarExpr(body[way])) {
      const Expression part = grammar->GetGrammarExpr(id);
      if (part.type == Kind::kRuleRef) {
        return 0;
      }
      size += part.size();
    }
  }
  return size;
}

// xgrammar first copies plain rules to where they start a way or repeat, which cannot be given up.
void check_growth(const xgrammar::Grammar& grammar) {
  std::vector<std::int64_t> sizes(grammar->NumRules());
  for (int rule = 0; rule < grammar->NumRules(); ++rule) {
    sizes[rule] = copied_size(grammar, rule);
  }
  std::int64_t size = 0;
  for (int id = 0; id < grammar->NumGrammarExprs(); ++id) {
    const Expression part = grammar->GetGrammarExpr(id);
    if (part.type == Kind::kRepeat) {
      size += (sizes[part[0]] + 1) * std::min(std::max(part[1], part[2]), kMostCopies);
    } else if (part.type == Kind::kSequence && part.size() > 0) {
      const Expression first = grammar->GetGrammarExpr(part[0]);
      size += first.type == Kind::kRuleRef ? sizes[first[0]] : 0;
    }
  }
  if (size > kMaxGrowth) {
    fail("it grows by more than {} characters when its rules are written out", kMaxGrowth);
  }
}

// xgrammar's macros, such as Regex, are no part of GBNF and have no bound on their size.
xgrammar::Grammar read_own_rules(const std::string& text) {
  xgrammar::Grammar grammar = xgrammar::Grammar::FromEBNF(text);
  for (int id = 0; id < grammar->NumGrammarExprs(); ++id) {
    const Kind kind = grammar->GetGrammarExpr(id).type;
    if (kind > Kind::kChoices && kind != Kind::kRepeat) {
      fail("it has a macro, which GBNF lacks");
    }
  }
  return grammar;
}

// xgrammar keeps a mask for each place in a grammar. Asking for them one at a time lets the work be
// given up, which its own loop does not.
void make_masks(CompiledGrammar& compiled, const std::vector<int>& rules, Duration deadline) {
  xgrammar::CompiledGrammar::Impl& parts = *compiled.grammar.ImplPtr();
  std::size_t bytes = 0;
  for (const int rule : rules) {
    const auto& automaton = parts.grammar->per_rule_fsms[rule].value().GetFsm();
    std::unordered_set<int> places;
    automaton.GetReachableStates(&places);
    for (const int place : places) {
      if (automaton.IsScanableState(place)) {
        bytes +=
            bytes_of(parts.GetAdaptiveTokenMask({rule, parts.grammar->GetRule(rule).body_expr_id,
                                                 place, xgrammar::ParserState::kNoPrevInputPos}));
      }
      check_time(deadline);
      if (bytes > kMaxCompiledBytes) {
        fail("it takes more than {} MiB", kMaxCompiledBytes >> 20);
      }
    }
  }
  PopulateRepeatInteriorBitsets(parts.grammar, parts.tokenizer_info,
                                &parts.adaptive_token_mask_cache);
  parts.enable_dynamic_compilation = false;
  compiled.bytes = std::max(bytes, compiled.grammar.MemorySizeBytes());
}

std::string key_of(const ReplyGrammar& grammar, std::string_view scope) {
  return fmt::format("{} {} {}{}{}", scope.size(), grammar.rules.size(), scope, grammar.rules,
                     grammar.own_rules);
}

}  // namespace

struct GrammarMatcher::Parts {
  // Runs a call of the matcher, unless it is stuck.
  template <class Call>
  void run(const Call& call) {
    const Duration start = thread_time();
    try {
      if (!is_stuck) {
        call(matcher ? *matcher : matcher.emplace(compiled->grammar));
      }
    } catch (const std::exception&) {
      is_stuck = true;
    }
    time_left -= thread_time() - start;
    is_stuck = is_stuck || time_left < Duration::zero();
  }

  std::shared_ptr<const CompiledGrammar> compiled;
  std::optional<xgrammar::GrammarMatcher> matcher{};
  Duration time_left = kMatchingTimeAtStart;
  bool is_stuck = false;
};

GrammarMatcher::GrammarMatcher(std::shared_ptr<const CompiledGrammar> grammar)
    : parts_(std::make_unique<Parts>(Parts{std::move(grammar)})) {}

GrammarMatcher::~GrammarMatcher() = default;

void GrammarMatcher::fill_mask(std::span<std::uint32_t> mask) {
  std::int64_t words = std::ssize(mask);
  DLTensor tensor{mask.data(), {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
  bool allows_any = false;
  parts_->time_left =
      std::min<Duration>(parts_->time_left + kMatchingTimeOfToken, kMatchingTimeAtStart);
  parts_->run([&](xgrammar::GrammarMatcher& matcher) {
    if (!matcher.IsTerminated()) {
      matcher.FillNextTokenBitmask(&tensor);
      allows_any = std::ranges::any_of(mask, [](std::uint32_t word) { return word != 0; });
    }
  });
  if (!allows_any) {
    std::ranges::fill(mask, ~std::uint32_t{0});
  }
}

bool GrammarMatcher::accept(TokenId token) {
  bool is_accepted = false;
  parts_->run([&](xgrammar::GrammarMatcher& matcher) { is_accepted = matcher.AcceptToken(token); });
  return is_accepted;
}

void GrammarMatcher::take_back(int tokens) {
  if (tokens > 0) {
    parts_->run([&](xgrammar::GrammarMatcher& matcher) { matcher.Rollback(tokens); });
  }
}

struct GrammarCompiler::Parts {
  // A failure is kept too, since it may have taken long.
  struct Entry {
    std::string key;
    std::shared_ptr<const CompiledGrammar> compiled{};
    std::string failure{};

    [[nodiscard]] std::size_t bytes() const {
      return sizeof(Entry) + key.size() + failure.size() + (compiled ? compiled->bytes : 0);
    }
  };

  // Most models are never asked for a grammar, and sorting a vocabulary takes time.
  const xgrammar::TokenizerInfo& vocabulary() {
    const std::scoped_lock lock(vocabulary_mutex);
    if (!known_vocabulary) {
      std::vector<std::string> texts(vocab_size);
      for (TokenId token = 0; token < vocab_size; ++token) {
        texts[token] = grammar::bytes_in_grammar(tokenizer, token);
      }
      known_vocabulary.emplace(texts, xgrammar::VocabType::RAW, vocab_size, stop_tokens);
    }
    return *known_vocabulary;
  }

  std::shared_ptr<const CompiledGrammar> make(const ReplyGrammar& source) {
    xgrammar::GrammarCompiler compiler(vocabulary(), /*max_threads=*/1, /*cache_enabled=*/false,
                                       /*max_memory_bytes=*/-1,
                                       /*enable_dynamic_compilation=*/true);
    const Duration deadline = thread_time() + kMaxCompileTime;
    xgrammar::Grammar whole = xgrammar::Grammar::FromEBNF(source.rules);
    if (!source.own_rules.empty()) {
      whole = xgrammar::Grammar::Concat({whole, read_own_rules(source.own_rules)});
    }
    check_growth(whole);
    auto compiled =
        std::make_shared<CompiledGrammar>(CompiledGrammar{compiler.CompileGrammar(whole)});
    // Our own rules are cut where that is cheapest already.
    const std::vector<int> rules = grammar::simplify_automata(
        compiled->grammar.ImplPtr()->grammar, /*joins_rules=*/!source.own_rules.empty(),
        [deadline] { check_time(deadline); });
    make_masks(*compiled, rules, deadline);
    return compiled;
  }

  std::optional<Entry> find(const std::string& key) {
    const std::scoped_lock lock(cache_mutex);
    const auto found = places.find(key);
    if (found == places.end()) {
      return std::nullopt;
    }
    entries.splice(entries.begin(), entries, found->second);
    return Entry{"", entries.front().compiled, entries.front().failure};
  }

  void keep(const Entry& entry) {
    const std::scoped_lock lock(cache_mutex);
    if (places.contains(entry.key)) {
      return;
    }
    entries.push_front(entry);
    places.emplace(entries.front().key, entries.begin());
    for (cached_bytes += entry.bytes(); cached_bytes > kCachedGrammarBytes; entries.pop_back()) {
      cached_bytes -= entries.back().bytes();
      places.erase(entries.back().key);
    }
  }

  Tokenizer tokenizer;
  int vocab_size;
  std::vector<TokenId> stop_tokens;

  std::mutex vocabulary_mutex{};
  std::optional<xgrammar::TokenizerInfo> known_vocabulary{};

  std::mutex cache_mutex{};
  std::list<Entry> entries{};  // The last used first.
  std::unordered_map<std::string_view, std::list<Entry>::iterator> places{};
  std::size_t cached_bytes = 0;
};

GrammarCompiler::GrammarCompiler(Tokenizer tokenizer, int vocab_size,
                                 std::vector<TokenId> stop_tokens)
    : parts_(new Parts{std::move(tokenizer), vocab_size, std::move(stop_tokens)}) {}

GrammarCompiler::~GrammarCompiler() = default;

const std::vector<TokenId>& GrammarCompiler::stop_tokens() const {
  return parts_->stop_tokens;
}

bool GrammarCompiler::has(const ReplyGrammar& grammar, std::string_view scope) const {
  return parts_->find(key_of(grammar, scope)).has_value();
}

std::shared_ptr<const CompiledGrammar> GrammarCompiler::compile(const ReplyGrammar& grammar,
                                                                std::string_view scope) const {
  std::string key = key_of(grammar, scope);
  std::optional<Parts::Entry> entry = parts_->find(key);
  if (!entry) {
    entry = {std::move(key)};
    try {
      entry->compiled = parts_->make(grammar);
    } catch (const std::runtime_error& error) {
      entry->failure = std::string_view(error.what()).substr(0, kMaxMessageBytes);
    }
    parts_->keep(*entry);
  }
  if (!entry->compiled) {
    throw FieldError(fmt::format("{} does not compile: {}", grammar.place, entry->failure),
                     grammar.field);
  }
  return entry->compiled;
}

}  // namespace moerun
