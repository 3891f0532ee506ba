#include "text/grammar/automata.h"

#include <compiled_grammar_impl.h>
#include <fmt/core.h>
#include <grammar_impl.h>
#include <gtest/gtest.h>
#include <xgrammar/xgrammar.h>

#include <random>
#include <unordered_set>

namespace moerun::grammar {
namespace {

// The stop token, and then every text of one to three letters from a to c.
constexpr int kTokens = 1 + 3 + 9 + 27;

xgrammar::CompiledGrammar compiled(const std::string& text) {
  std::vector<std::string> texts{""};
  for (std::size_t shorter = 0; texts.size() < kTokens; ++shorter) {
    for (const char letter : {'a', 'b', 'c'}) {
      texts.push_back(texts[shorter] + letter);
    }
  }
  const xgrammar::TokenizerInfo vocabulary(texts, xgrammar::VocabType::RAW, kTokens,
                                           std::vector{0});
  return xgrammar::GrammarCompiler(vocabulary, /*max_threads=*/1, /*cache_enabled=*/false,
                                   /*max_memory_bytes=*/-1, /*enable_dynamic_compilation=*/true)
      .CompileGrammar(xgrammar::Grammar::FromEBNF(text));
}

std::vector<int> simplify(xgrammar::CompiledGrammar& grammar, bool joins_rules) {
  return simplify_automata(grammar.ImplPtr()->grammar, joins_rules, [] {});
}

const xgrammar::CompactFSMWithStartEnd& automaton_of(const xgrammar::CompiledGrammar& grammar,
                                                     int rule) {
  return grammar.ImplPtr()->grammar->per_rule_fsms[rule].value().GetFsm();
}

std::vector<int> allowed_tokens(xgrammar::GrammarMatcher& matcher) {
  std::uint64_t mask = 0;
  std::int64_t words = 2;
  DLTensor tensor{&mask, {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &words, nullptr, 0};
  matcher.FillNextTokenBitmask(&tensor);
  std::vector<int> tokens;
  for (int token = 0; token < kTokens; ++token) {
    if ((mask >> token & 1) != 0) {
      tokens.push_back(token);
    }
  }
  return tokens;
}

std::string random_ways(std::mt19937& random, int depth) {
  const std::vector<std::string> atoms{R"("a")", R"("b")", R"("ca")", "[ab]", "[b-c]", "x", "y"};
  const std::vector<std::string> counts{"", "", "", "", "*", "+", "?", "{2,3}"};
  std::string text;
  for (unsigned ways = 1 + random() % 2; ways > 0; --ways) {
    for (unsigned parts = 1 + random() % 2; parts > 0; --parts) {
      text += depth > 0 && random() % 4 == 0 ? "(" + random_ways(random, depth - 1) + ")"
                                             : atoms[random() % atoms.size()];
      text += counts[random() % counts.size()] + " ";
    }
    text += ways > 1 ? "| " : "";
  }
  return text;
}

TEST(Automata, AllowTheSameTokensAsBefore) {
  for (int seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::string text = "root ::= " + random_ways(random, 2);
    text += "\nx ::= \"c\" | " + random_ways(random, 1);
    text += "\ny ::= \"b\" | \"a\" " + random_ways(random, 0);
    xgrammar::CompiledGrammar simple = compiled(text);
    simplify(simple, /*joins_rules=*/seed % 4 != 0);
    xgrammar::GrammarMatcher before(compiled(text));
    xgrammar::GrammarMatcher after(simple);
    for (int step = 0; step < 4 && !before.IsTerminated(); ++step) {
      const std::vector<int> tokens = allowed_tokens(before);
      ASSERT_EQ(allowed_tokens(after), tokens) << text;
      const int token = tokens.at(random() % tokens.size());
      ASSERT_TRUE(before.AcceptToken(token) && after.AcceptToken(token)) << text;
    }
  }
}

TEST(Automata, AnEnumIsInOneStateAtATime) {
  std::string text = R"(root ::= "'none'")";
  for (int value = 0; value < 1000; ++value) {
    text += fmt::format(R"( | "'item-{}'")", value);
  }
  xgrammar::CompiledGrammar grammar = compiled(text);
  const xgrammar::CompactFSM& states =
      automaton_of(grammar, simplify(grammar, /*joins_rules=*/false).front()).GetFsm();
  for (int state = 0; state < states.NumStates(); ++state) {
    int last_byte = -1;
    for (const xgrammar::FSMEdge& edge : states.GetEdges(state)) {
      ASSERT_GT(edge.min, std::exchange(last_byte, edge.max));
    }
  }
}

TEST(Automata, EachRuleNumbersOnlyItsOwnStates) {
  xgrammar::CompiledGrammar grammar = compiled("root ::= \"ab\" x\nx ::= \"c\" | \"a\" x \"b\"");
  for (const int rule : simplify(grammar, /*joins_rules=*/false)) {
    std::unordered_set<int> reached;
    automaton_of(grammar, rule).GetReachableStates(&reached);
    EXPECT_EQ(automaton_of(grammar, rule).NumStates(), std::ssize(reached));
  }
}

TEST(Automata, AStringOfCharactersBecomesOneRule) {
  xgrammar::CompiledGrammar grammar = compiled(R"(
root ::= string | "[" root "]"
string ::= "'" ([^'\\] | "\\" (['n] | "u" hex{4}))* "'"
hex ::= [0-9a-f])");
  const std::vector<int> rules = simplify(grammar, /*joins_rules=*/true);
  const auto& last = grammar.ImplPtr()->grammar->GetRule(rules.back());
  EXPECT_EQ(last.name, "string");
}

TEST(Automata, JoiningCopiesFewStatesThatReadWords) {
  xgrammar::CompiledGrammar grammar = compiled("root ::= (name \",\"){20}\nname ::= [a-z]{1,30}");
  int states = 0;
  for (const int rule : simplify(grammar, /*joins_rules=*/true)) {
    states += automaton_of(grammar, rule).NumStates();
  }
  EXPECT_LT(states, 100);
}

}  // namespace
}  // namespace moerun::grammar
