#include "text/grammar/reply_grammar.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "text/grammar/gbnf.h"
#include "text/grammar/value_rules.h"

namespace moerun {
namespace grammar {
namespace {

using Form = ReplyDemand::Form;

class ReplyRules {
 public:
  ReplyRules(const ReplyDemand& demand, const ReplyFormat& format, const Tokenizer& tokenizer)
      : demand_(demand),
        format_(format),
        syntax_(syntax_of(format.markup)),
        drops_space_(format.starts_text && tokenizer.strips_leading_space()),
        rules_(tokenizer),
        values_(rules_, syntax_) {}

  std::string text() {
    const Term space = drops_space_ ? optional(literal(" ")) : Term{};
    return rules_.text(space + (format_.markup == Markup::harmony ? messages() : tagged_reply()));
  }

 private:
  Term optional(const Term& term) { return rules_.any_of({{}, term}); }
  Term any_number_of(const Term& term) { return repeated(rules_.any_of({term}), 0, std::nullopt); }
  [[nodiscard]] Term tag(std::string_view text) const { return rules_.tag(text); }

  // The user's own grammar follows ours, so here it is nothing.
  Term answer(const ReplyDemand::Answer& wanted) {
    const Field& source = wanted.source;
    if (wanted.form == Form::schema) {
      return values_.of(source, wanted.is_strict, Notation::json);
    }
    if (wanted.form == Form::regex) {
      const Schema strict{source, /*is_strict=*/true};
      const std::optional<Pattern> pattern =
          pattern_at(source, source.text(), Shape(strict), PatternUse::whole_text);
      return pattern ? pattern_term(rules_, *pattern, {}) : Term{};
    }
    if (wanted.form == Form::grammar) {
      return {};
    }
    const Term choices = rules_.add();
    for (const Field& choice : source.items()) {
      if (choice.text().starts_with('\n') && (format_.is_thinking || format_.expects_reasoning)) {
        choice.reject("cannot start with a line break, which would count as the reasoning's");
      }
      rules_.add_way(choices, literal(choice.text()));
    }
    if (!rules_.can_match(choices)) {
      source.must_be("a list of at least one string");
    }
    return choices;
  }

  Term arguments(const ReplyDemand::Tool& tool, Notation notation) {
    static const Json no_parameters = {{"properties", Json::object()}};
    return values_.of(tool.parameters ? tool.parameters : Field(no_parameters), tool.is_strict,
                      notation, kObject);
  }

  // Free text that ends at the budget, if there is one.
  Term thoughts(const std::string& end) {
    Term text = rules_.text_without({end});
    if (!demand_.reasoning_budget) {
      return text;
    }
    if (demand_.reasoning_budget == 0) {
      return {};
    }
    const Term limited = rules_.add(fmt::format("[max_tokens={}]", *demand_.reasoning_budget));
    rules_.add_way(limited, text);
    return limited;
  }

  Term tagged_reply() {
    Term content = tagged_content();
    if (!format_.is_thinking && !format_.expects_reasoning) {
      return content;
    }
    const Term close = tag(syntax_.reasoning_end);
    const Term rest = demand_.binds_content() ? close + rules_.regex("\n{0,2}") + content
                                              : optional(close + content);
    Term reasoning = thoughts(rules_.bytes_of(syntax_.reasoning_end)) + rest;
    if (format_.is_thinking) {
      return reasoning;
    }
    const bool starts_line = format_.markup == Markup::argument_tags;
    const Term open =
        (starts_line ? optional(literal("\n")) : Term{}) + tag(syntax_.reasoning_start);
    return rules_.any_of({open + reasoning, content});
  }

  Term tagged_content() {
    // So that the reasoning has one way to be read, which is the one with the budget.
    std::vector<std::string> tags{format_.may_think ? rules_.bytes_of(syntax_.reasoning_start)
                                                    : ""};
    if (!demand_.binds_content()) {
      return rules_.text_without(tags);
    }
    Term calls = demand_.tools.empty() ? rules_.add() : tagged_calls();
    if (demand_.forces_call) {
      return calls;
    }
    if (demand_.answer) {
      return rules_.any_of({answer(*demand_.answer), calls});
    }
    for (const std::string_view start : syntax_.block_starts) {
      tags.emplace_back(start);
    }
    const Term text = rules_.text_without(tags);
    if (syntax_.is_bare) {
      return rules_.any_of({calls, optional(Term{R"([^\[ \t\r\n])"} + text)});
    }
    return text + optional(calls);
  }

  Term tagged_calls() {
    const Term call = rules_.add();
    for (const ReplyDemand::Tool& tool : demand_.tools) {
      rules_.add_way(call, call_of(tool));
    }
    const auto several = [&](const Term& one, const Term& separator) {
      return demand_.allows_one_call ? one : one + any_number_of(separator + one);
    };
    const Term line = literal("\n");
    const Term start = tag(syntax_.block_starts[0]);
    const Term end = tag(syntax_.block_end);
    if (syntax_.lists_calls && syntax_.form == CallForm::elements) {
      return start + line + several(call, {}) + end;
    }
    if (syntax_.lists_calls) {
      const Term list = literal("[") + several(call, rules_.regex(", ?")) + literal("]");
      if (syntax_.form == CallForm::json) {
        return rules_.any_of({start, tag(syntax_.block_starts[1])}) + list;
      }
      return syntax_.is_bare ? list : start + list + end;
    }
    const bool starts_with_name =
        syntax_.form == CallForm::braced ||
        (syntax_.elements != nullptr && syntax_.elements->name_end.empty());
    const Term block = rules_.any_of({start + (starts_with_name ? Term{} : line) + call + end});
    return several(block, optional(line));
  }

  Term call_of(const ReplyDemand::Tool& tool) {
    const Term line = literal("\n");
    if (syntax_.form == CallForm::json) {
      return literal(fmt::format(R"({{"name": {}, "arguments": )", Json(tool.name).dump())) +
             arguments(tool, Notation::json) + literal(syntax_.lists_calls ? "}" : "}\n");
    }
    if (syntax_.form != CallForm::elements) {
      return literal(fmt::format("{}{}", syntax_.name_prefix, tool.name)) +
             arguments(tool,
                       syntax_.form == CallForm::python ? Notation::keywords : Notation::braced);
    }
    const ElementTags& tags = *syntax_.elements;
    const Term elements = arguments(tool, Notation::elements);
    if (tags.name_end.empty()) {
      return literal(tool.name) + rules_.regex("\n?") + elements;
    }
    return literal(fmt::format("{}{}{}\n", tags.call_start, tool.name, tags.name_end)) + elements +
           tag(tags.call_end) + line;
  }

  // Harmony's. The prompt ends in the header of the first, unless it is continued.
  Term messages() {
    const Term channel = tag("<|channel|>");
    const Term body = tag("<|message|>");
    const Term next = tag("<|end|>") + tag("<|start|>") + literal("assistant");
    const std::string any_tag(rules_.bytes_of("<|end|>") == "<|end|>" ? "<|" : kTagSign);
    Term text = rules_.text_without({any_tag});
    if (format_.continues && !format_.is_thinking) {
      return text;
    }
    const Term json = optional(literal(" ") + optional(tag("<|constrain|>")) + literal("json"));
    const Term last = rules_.add();
    if (!demand_.binds_content()) {
      const Term headers =
          rules_.any_of({literal(" to="), channel + literal("final"),
                         channel + literal("commentary"), channel + literal("analysis to=")});
      rules_.add_way(last, headers + rules_.text_without({rules_.bytes_of("<|call|>")}));
    } else if (!demand_.forces_call) {
      const Term final = channel + literal("final");
      rules_.add_way(last, demand_.answer ? final + json + body + answer(*demand_.answer)
                                          : final + body + text);
    }
    if (demand_.binds_content() && !demand_.tools.empty()) {
      const Term commentary = channel + literal("commentary");
      const Term call = rules_.add();
      for (const ReplyDemand::Tool& tool : demand_.tools) {
        const Term to = literal(fmt::format(" to={}{}", syntax_.name_prefix, tool.name));
        rules_.add_way(call, rules_.any_of({commentary + to, to + commentary}) + json + body +
                                 arguments(tool, Notation::json));
      }
      const bool has_preamble = !demand_.forces_call && !demand_.answer;
      rules_.add_way(last,
                     (has_preamble ? optional(commentary + body + text + next) : Term{}) + call);
    }
    const Term reasoning = thoughts(any_tag) + next;
    return (format_.is_thinking ? reasoning
                                : optional(channel + literal("analysis") + body + reasoning)) +
           last;
  }

  const ReplyDemand& demand_;
  const ReplyFormat& format_;
  const Syntax& syntax_;
  bool drops_space_;
  Rules rules_;
  ValueRules values_;
};

}  // namespace
}  // namespace grammar

std::shared_ptr<const ReplyGrammar> make_reply_grammar(const ReplyDemand& demand,
                                                       const ReplyFormat& format,
                                                       const Tokenizer& tokenizer) {
  const bool may_reason = format.is_thinking || format.expects_reasoning;
  if (!demand.binds_content() && !(demand.reasoning_budget && may_reason)) {
    return nullptr;
  }
  if ((demand.answer || demand.forces_call) && format.continues && !format.is_thinking) {
    fail("a reply that continues the assistant's text cannot have a forced form or call");
  }
  const bool has_answer = demand.answer && !demand.forces_call;
  const Json absent;
  const Field blamed = has_answer ? demand.answer->source : Field(absent, "tools");
  ReplyGrammar result{.rules = "", .place = blamed.place(), .field = blamed.path()};
  if (has_answer && demand.answer->form == ReplyDemand::Form::grammar) {
    if (!demand.tools.empty()) {
      blamed.reject("cannot be used with tools");
    }
    if (blamed.text().size() > kMaxOwnGrammarBytes) {
      blamed.reject(fmt::format("has more than {} bytes", kMaxOwnGrammarBytes));
    }
    result.own_rules = grammar::ebnf_of_gbnf(blamed.text());
  }
  try {
    result.rules = grammar::ReplyRules(demand, format, tokenizer).text();
  } catch (const grammar::TooLarge& error) {
    blamed.reject(fmt::format("is too large: {}", error.what()));
  }
  return std::make_shared<const ReplyGrammar>(std::move(result));
}

}  // namespace moerun
