#include "text/grammar/automata.h"

#include <grammar_impl.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <unordered_set>
#include <utility>

namespace moerun::grammar {
namespace {

using Edge = xgrammar::FSMEdge;
using Kind = xgrammar::Grammar::Impl::GrammarExprType;
using Original = xgrammar::CompactFSMWithStartEnd;

constexpr std::size_t kMaxJoinedStates = 8000;

// A step copies a state or puts one into a subset. Most tries to join fail in an ambiguous grammar,
// so all its rules share some steps, and past those each has a few.
constexpr std::int64_t kStepsOfGrammar = 2'000'000;
constexpr std::int64_t kMostStepsOfRule = 100'000;
constexpr std::int64_t kFewStepsOfRule = 1000;

// The mask of a state that reads words takes up to 60 ms to compile with Qwen's vocabulary, and
// joining copies such states. A whole grammar may get so many, which is room for the largest count
// that xgrammar writes out, and past that any rule a few.
constexpr int kWideStatesOfGrammar = 132;
constexpr int kWideStatesOfRule = 4;
constexpr int kWideRange = 13;  // Half of the letters.

// So that bytes and references to rules are symbols of one alphabet.
constexpr int kFirstRuleSymbol = Edge::kMaxChar + 1;

// It starts at state 0.
struct Automaton {
  std::vector<std::vector<Edge>> edges;
  std::vector<int> ends;
};

// Numbers things in the order in which they are first met.
template <class Key>
class Numbering {
 public:
  int of(Key key) {
    const auto [place, is_new] = numbers_.try_emplace(std::move(key), keys_.size());
    if (is_new) {
      keys_.push_back(&place->first);
    }
    return place->second;
  }

  [[nodiscard]] std::size_t size() const { return keys_.size(); }
  const Key& operator[](std::size_t number) const { return *keys_[number]; }

 private:
  std::map<Key, int> numbers_;
  std::vector<const Key*> keys_;
};

std::vector<Edge> edges_of(const Original& automaton) {
  std::unordered_set<int> states;
  automaton.GetReachableStates(&states);
  std::vector<Edge> all;
  for (const int state : states) {
    const auto edges = automaton.GetFsm().GetEdges(state);
    all.insert(all.end(), edges.begin(), edges.end());
  }
  return all;
}

// Null for a rule that is more than its automaton's language, or that xgrammar counts in.
const Original* plain_automaton(const xgrammar::Grammar& grammar, int index) {
  const auto& rule = grammar->GetRule(index);
  const Original& automaton = grammar->per_rule_fsms[index].value().GetFsm();
  const bool has_option = rule.max_tokens >= 0 || rule.max_chars >= 0 || rule.is_lazy ||
                          rule.temperature || !rule.capture_name.empty() ||
                          grammar->GetSuffixStopInfo(index) != nullptr;
  const bool is_plain = !has_option &&
                        grammar->GetGrammarExpr(rule.body_expr_id).type == Kind::kChoices &&
                        std::ranges::none_of(edges_of(automaton), &Edge::IsAuxEdge);
  return is_plain ? &automaton : nullptr;
}

// A tree of the rule's ways has no more states than this.
std::size_t written_size(const xgrammar::Grammar& grammar, int rule) {
  std::size_t size = 0;
  for (const int way : grammar->GetGrammarExpr(grammar->GetRule(rule).body_expr_id)) {
    for (const int part : grammar->GetGrammarExpr(way)) {
      size += grammar->GetGrammarExpr(part).size();
    }
  }
  return size;
}

// The rule's own states, and with `joins` a copy of each plain rule for each place that it returns
// to. A reference at the end of a rule returns where that rule does, which makes a loop of such a
// recursion. Any other recursion grows past the limit, and gives nothing.
std::optional<Automaton> copy_of(const std::vector<const Original*>& plain, int first, bool joins,
                                 std::int64_t& steps_left) {
  constexpr int kOutside = -1;
  Numbering<std::array<int, 3>> places;  // A rule, its state, and the place that it returns to.
  places.of({first, plain[first]->GetStart(), kOutside});
  Automaton copy;
  for (int place = 0; std::cmp_less(place, places.size()); ++place) {
    if (--steps_left < 0 || (joins && places.size() > kMaxJoinedStates)) {
      return std::nullopt;
    }
    const auto [rule, state, next] = places[place];
    const Original& original = *plain[rule];
    std::vector<Edge>& edges = copy.edges.emplace_back();
    for (const Edge& edge : original.GetFsm().GetEdges(state)) {
      const int callee = edge.GetRefRuleId();
      if (!joins || !edge.IsRuleRef() || plain[callee] == nullptr) {
        edges.emplace_back(edge.min, edge.max, places.of({rule, edge.target, next}));
        continue;
      }
      const bool is_last =
          original.IsEndState(edge.target) && original.GetFsm().GetEdges(edge.target).size() == 0;
      const int after = is_last ? next : places.of({rule, edge.target, next});
      edges.emplace_back(Edge::kEpsilon, 0, places.of({callee, plain[callee]->GetStart(), after}));
    }
    if (original.IsEndState(state) && next == kOutside) {
      copy.ends.push_back(place);
    } else if (original.IsEndState(state)) {
      edges.emplace_back(Edge::kEpsilon, 0, next);
    }
  }
  return copy;
}

bool is_end(const Automaton& automaton, int state) {
  return std::ranges::binary_search(automaton.ends, state);
}

// With what they reach by no symbol, and without those that only lead on. In rising order.
std::vector<int> closure_of(const Automaton& automaton, std::vector<int> waiting) {
  std::unordered_set<int> seen;
  std::vector<int> states;
  while (!waiting.empty()) {
    const int state = waiting.back();
    waiting.pop_back();
    if (!seen.insert(state).second) {
      continue;
    }
    bool counts = is_end(automaton, state);
    for (const Edge& edge : automaton.edges[state]) {
      counts = counts || !edge.IsEpsilon();
      if (edge.IsEpsilon()) {
        waiting.push_back(edge.target);
      }
    }
    if (counts) {
      states.push_back(state);
    }
  }
  std::ranges::sort(states);
  return states;
}

// Where the states go, by each symbol from a key up to the next key. The last key has no states.
std::map<int, std::vector<int>> moves_of(const Automaton& automaton,
                                         const std::vector<int>& states) {
  std::vector<Edge> edges;  // Of symbols.
  std::map<int, std::vector<int>> moves;
  for (const int state : states) {
    for (Edge edge : automaton.edges[state]) {
      if (edge.IsRuleRef()) {
        edge.min = edge.max = kFirstRuleSymbol + edge.GetRefRuleId();
      }
      if (!edge.IsEpsilon()) {
        moves.try_emplace(edge.min);
        moves.try_emplace(edge.max + 1);
        edges.push_back(edge);
      }
    }
  }
  for (const Edge& edge : edges) {
    for (auto move = moves.find(edge.min); move->first <= edge.max; ++move) {
      move->second.push_back(edge.target);
    }
  }
  return moves;
}

// The subset construction. Nothing if it takes more states or steps than that.
std::optional<Automaton> deterministic(const Automaton& automaton, std::size_t most_states,
                                       std::int64_t& steps_left) {
  Numbering<std::vector<int>> subsets;
  subsets.of(closure_of(automaton, {0}));
  Automaton result;
  for (int subset = 0; std::cmp_less(subset, subsets.size()); ++subset) {
    if (subsets.size() > most_states || steps_left < 0) {
      return std::nullopt;
    }
    if (std::ranges::any_of(subsets[subset], [&](int state) { return is_end(automaton, state); })) {
      result.ends.push_back(subset);
    }
    std::vector<Edge>& edges = result.edges.emplace_back();
    const std::map<int, std::vector<int>> moves = moves_of(automaton, subsets[subset]);
    for (auto move = moves.begin(); move != moves.end(); ++move) {
      const auto& [symbol, states] = *move;
      if (states.empty()) {
        continue;
      }
      const int target = subsets.of(closure_of(automaton, states));
      steps_left -= std::ssize(states) + std::ssize(subsets[target]);
      if (symbol >= kFirstRuleSymbol) {
        edges.emplace_back(Edge::kRuleRef, symbol - kFirstRuleSymbol, target);
      } else {
        edges.emplace_back(symbol, std::next(move)->first - 1, target);
      }
    }
  }
  return result;
}

int wide_states(const Automaton& automaton) {
  const auto is_wide = [](const Edge& edge) {
    return edge.IsCharRange() && edge.min < 0x80 && edge.max - edge.min + 1 >= kWideRange;
  };
  return static_cast<int>(std::ranges::count_if(
      automaton.edges, [&](const auto& edges) { return std::ranges::any_of(edges, is_wide); }));
}

// What the rules of a grammar may yet spend on joining.
struct Allowance {
  std::int64_t steps = kStepsOfGrammar;
  int wide_states = kWideStatesOfGrammar;
};

// Nothing if it is not regular, or is too large.
std::optional<Automaton> joined(const std::vector<const Original*>& plain, int rule,
                                Allowance& left) {
  const std::int64_t steps = std::clamp(left.steps, kFewStepsOfRule, kMostStepsOfRule);
  std::int64_t steps_left = steps;
  const std::optional<Automaton> copy = copy_of(plain, rule, /*joins=*/true, steps_left);
  std::optional<Automaton> whole =
      copy ? deterministic(*copy, kMaxJoinedStates, steps_left) : std::nullopt;
  left.steps -= steps - steps_left;
  if (!whole || wide_states(*whole) > std::max(left.wide_states, kWideStatesOfRule)) {
    return std::nullopt;
  }
  left.wide_states -= wide_states(*whole);
  return whole;
}

// Nothing if it would be larger than a tree of its ways.
std::optional<Automaton> alone(const std::vector<const Original*>& plain, int rule,
                               std::size_t size) {
  constexpr int kStepsOfState = 32;
  std::int64_t steps_left = kFewStepsOfRule + kStepsOfState * static_cast<std::int64_t>(size);
  const std::optional<Automaton> copy = copy_of(plain, rule, /*joins=*/false, steps_left);
  return copy ? deterministic(*copy, copy->edges.size() + size, steps_left) : std::nullopt;
}

// With states of its own. xgrammar numbers those of all rules together, and each parser then keeps
// a byte for every one of them in each rule that it meets.
xgrammar::CompactFSMWithStartEndWithSize packed(Automaton automaton) {
  const xgrammar::CompactFSM states = xgrammar::FSM(std::move(automaton.edges)).ToCompact();
  return xgrammar::CompactFSMWithStartEndWithSize(Original(states, 0, std::move(automaton.ends)),
                                                  static_cast<int>(states.GetNumEdges()),
                                                  states.NumStates());
}

}  // namespace

std::vector<int> simplify_automata(xgrammar::Grammar& grammar, bool joins_rules,
                                   const std::function<void()>& check) {
  std::vector<const Original*> plain(grammar->NumRules());
  for (int rule = 0; rule < grammar->NumRules(); ++rule) {
    plain[rule] = plain_automaton(grammar, rule);
  }
  auto automata = grammar->per_rule_fsms;
  Allowance left;
  Numbering<int> reached;
  reached.of(grammar->GetRootRuleId());
  std::vector<int> rules;
  while (rules.size() < reached.size()) {
    check();
    const int rule = reached[rules.size()];
    rules.push_back(rule);
    if (plain[rule] != nullptr) {
      std::optional<Automaton> simple = joins_rules ? joined(plain, rule, left) : std::nullopt;
      if (!simple) {
        simple = alone(plain, rule, written_size(grammar, rule));
      }
      if (simple) {
        automata[rule] = packed(std::move(*simple));
      }
    }
    for (const Edge& edge : edges_of(automata[rule].value().GetFsm())) {
      if (edge.IsRuleRef()) {
        reached.of(edge.GetRefRuleId());
      } else if (edge.IsRepeatRef()) {
        reached.of(grammar->complete_fsm.GetRepeatEdgeInfo(edge.GetAuxIndex()).RuleId());
      }
    }
  }
  grammar->per_rule_fsms = std::move(automata);
  return rules;
}

}  // namespace moerun::grammar
