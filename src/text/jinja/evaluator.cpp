#include "text/jinja/evaluator.h"

#include <algorithm>
#include <iterator>

#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/loop.h"
#include "text/jinja/printing.h"

namespace moerun::jinja {
namespace {

// The variables of a running block.
struct Scope : std::enable_shared_from_this<Scope> {
  Scope(const Block& running, Scope* enclosing)
      : block(running), outer(enclosing), allocation(running.slots.size() * sizeof(Value)) {}

  Value& at(Address address) {
    Scope* scope = this;
    for (int i = 0; i < address.hops; ++i) {
      scope = scope->outer;
    }
    return scope->values[address.index];
  }

  const Block& block;
  Scope* outer;
  Budget::Allocation allocation;
  Values values;
  Value captured;  // The text of a `set` or `filter` block, once it has run.
};

enum class Flow { kNext, kBreak, kContinue };

// Runs one node, and gives its line to an Error that has none.
auto at_line(int line, const auto& run) {
  try {
    const Budget::Descent descent;
    return run();
  } catch (const LineError&) {
    throw;
  } catch (const Rejection&) {
    throw;
  } catch (const Error& error) {
    throw LineError(line, error.what());
  }
}

class Evaluator {
 public:
  Evaluator(const Dict& variables, std::vector<std::size_t>* message_ends)
      : variables_(variables), message_ends_(message_ends) {}

  std::string run(const Block& root) {
    execute(root.statements, *enter(root, nullptr), output_);
    return std::string(output_.view());
  }

 private:
  std::shared_ptr<Scope> enter(const Block& block, Scope* outer) {
    auto scope = std::make_shared<Scope>(block, outer);
    reset(*scope);
    return scope;
  }

  void reset(Scope& scope) {
    Budget::spend(scope.block.slots.size());
    scope.values.clear();
    for (const Slot& slot : scope.block.slots) {
      if (slot.start == Slot::Start::kUndefined) {
        scope.values.push_back(Value::undefined(slot.name));
      } else if (slot.start == Slot::Start::kOuterScope) {
        scope.values.push_back(scope.at(slot.outer));
      } else {
        const Value* given = variables_.find(slot.name);
        scope.values.push_back(given != nullptr ? *given : globals_.find(slot.name));
      }
    }
  }

  void assign(const Expression& target, Value value, Scope& scope) {
    if (target.type == Expression::Type::kVariable) {
      scope.at(target.address) = std::move(value);
    } else if (target.type == Expression::Type::kAttribute) {
      evaluate(target.operands[0], scope).fields().set(target.value, std::move(value));
    } else {
      const Values elements = unpack(value, target.operands.size());
      for (std::size_t i = 0; i < elements.size(); ++i) {
        assign(target.operands[i], elements[i], scope);
      }
    }
  }

  Flow execute(const std::vector<Statement>& statements, Scope& scope, TextBuffer& out) {
    for (const Statement& statement : statements) {
      const Flow flow = at_line(statement.line, [&] { return execute(statement, scope, out); });
      if (flow != Flow::kNext) {
        return flow;
      }
    }
    return Flow::kNext;
  }

  Flow execute(const Statement& statement, Scope& scope, TextBuffer& out) {
    using enum Statement::Type;
    switch (statement.type) {
      case kPrint:
        out += to_string(evaluate(statement.expressions[0], scope)).text();
        break;
      case kSet:
        assign(*statement.target, evaluate(statement.expressions[0], scope), scope);
        break;
      case kMacro:
        assign(*statement.target, define_macro(statement.blocks[0], scope), scope);
        break;
      case kIf:
        return execute_if(statement, scope, out);
      case kFor:
        return execute_for(statement, scope, out);
      case kCapture:
        return execute_capture(statement, scope, out);
      case kWith:
        return execute_with(statement, scope, out);
      case kBreak:
        return Flow::kBreak;
      case kContinue:
        return Flow::kContinue;
    }
    return Flow::kNext;
  }

  Flow execute_if(const Statement& statement, Scope& scope, TextBuffer& out) {
    for (std::size_t i = 0; i < statement.blocks.size(); ++i) {
      if (evaluate(statement.expressions[i], scope).truth()) {
        return execute(statement.blocks[i].statements, scope, out);
      }
    }
    return Flow::kNext;
  }

  // The elements that pass a loop's condition.
  Stream passing(const Value& iterable, const Block& condition, Scope& scope) {
    if (condition.expressions.empty()) {
      return iterable.iterate();
    }
    return [this, &condition, next = iterable.iterate(),
            inner = enter(condition, &scope)]() -> std::optional<Value> {
      while (auto element = next()) {
        assign(condition.targets[0], *element, *inner);
        if (evaluate(condition.expressions[0], *inner).truth()) {
          return element;
        }
      }
      return std::nullopt;
    };
  }

  [[nodiscard]] bool has_role(const Value& element) const {
    return element.is(Kind::kDict) && element.entries().find(role_) != nullptr;
  }

  void note_message_end(bool is_message) {
    const std::size_t length = output_.view().size();
    if (is_message && message_ends_ != nullptr &&
        (message_ends_->empty() || message_ends_->back() != length)) {
      message_ends_->push_back(length);
    }
  }

  Flow execute_for(const Statement& statement, Scope& scope, TextBuffer& out) {
    const Block& body = statement.blocks[Statement::kBody];
    const Value iterable = evaluate(statement.expressions[0], scope);
    const auto loop =
        std::make_shared<Loop>(passing(iterable, statement.blocks[Statement::kCondition], scope));
    const Value loop_value =
        Value::loop([loop](const Value& name) { return loop->attribute(name); }, iterable);
    // The condition's scope may come to hold the loop, so the source is dropped on errors too.
    const std::unique_ptr<Loop, decltype([](Loop* ended) { ended->finish(); })> end(loop.get());
    const auto inner = std::make_shared<Scope>(body, &scope);
    bool completed_a_turn = false;
    while (auto element = loop->advance()) {
      const bool is_message = loops_ == 0 && &out == &output_ && has_role(*element);
      note_message_end(is_message);
      reset(*inner);
      assign(body.targets[0], std::move(*element), *inner);
      assign(body.targets[1], loop_value, *inner);
      ++loops_;
      const Flow flow = execute(body.statements, *inner, out);
      --loops_;
      note_message_end(is_message);
      if (flow == Flow::kBreak) {
        break;
      }
      completed_a_turn |= flow == Flow::kNext;
    }
    // In Jinja, `else` also runs if every turn ended in `break` or `continue`.
    const Block& otherwise = statement.blocks[Statement::kOtherwise];
    return completed_a_turn ? Flow::kNext
                            : execute(otherwise.statements, *enter(otherwise, &scope), out);
  }

  Flow execute_capture(const Statement& statement, Scope& scope, TextBuffer& out) {
    const Block& block = statement.blocks[0];
    const auto inner = enter(block, &scope);
    TextBuffer text;
    if (const Flow flow = execute(block.statements, *inner, text); flow != Flow::kNext) {
      return flow;
    }
    inner->captured = text.view();
    Value filtered = evaluate(block.expressions[0], *inner);
    if (statement.target) {
      assign(*statement.target, std::move(filtered), scope);
    } else {
      out += filtered.text();
    }
    return Flow::kNext;
  }

  Flow execute_with(const Statement& statement, Scope& scope, TextBuffer& out) {
    const Block& block = statement.blocks[0];
    const auto inner = enter(block, &scope);
    for (std::size_t i = 0; i < block.targets.size(); ++i) {
      assign(block.targets[i], evaluate(statement.expressions[i], scope), *inner);
    }
    return execute(block.statements, *inner, out);
  }

  Value define_macro(const Block& macro, Scope& scope) {
    return Value::function([this, &macro, home = scope.weak_from_this()](const Arguments& given) {
      const auto outer = home.lock();
      if (outer == nullptr) {
        throw Error("calling a macro after its block has ended is not supported");
      }
      return call_macro(macro, given, *outer);
    });
  }

  Value call_macro(const Block& macro, const Arguments& arguments, Scope& outer) {
    std::vector<std::string_view> names;
    names.reserve(macro.targets.size());
    for (const Expression& parameter : macro.targets) {
      names.push_back(parameter.value.text());
    }
    const std::vector<const Value*> matched = arguments.match(names);
    const auto scope = enter(macro, &outer);
    for (std::size_t i = 0; i < names.size(); ++i) {
      const Expression& parameter = macro.targets[i];
      assign(parameter, matched[i] != nullptr ? *matched[i] : Value::undefined(parameter.value),
             *scope);
    }
    const std::size_t first_default = names.size() - macro.expressions.size();
    for (std::size_t i = first_default; i < names.size(); ++i) {
      if (matched[i] == nullptr) {
        assign(macro.targets[i], evaluate(macro.expressions[i - first_default], *scope), *scope);
      }
    }
    TextBuffer out;
    execute(macro.statements, *scope, out);
    return out.view();
  }

  Value evaluate(const Expression& expression, Scope& scope) {
    return at_line(expression.line, [&] { return compute(expression, scope); });
  }

  Value compute(const Expression& expression, Scope& scope) {
    using enum Expression::Type;
    switch (expression.type) {
      case kLiteral:
        return expression.value;
      case kVariable:
        return scope.at(expression.address);
      case kCaptured:
        return scope.captured;
      case kList:
        return Value::list(evaluate_operands(expression, scope));
      case kTuple:
        return Value::tuple(evaluate_operands(expression, scope));
      case kDict:
        return make_dict(evaluate_operands(expression, scope));
      case kSlice: {
        const Values parts = evaluate_operands(expression, scope);
        return slice(parts[0], parts[1], parts[2], parts[3]);
      }
      default:
        return continue_from(evaluate(expression.operands[0], scope), expression, scope);
    }
  }

  // The rest of an expression whose first operand is known.
  Value continue_from(Value first, const Expression& expression, Scope& scope) {
    using enum Expression::Type;
    const auto operand = [&](int index) { return evaluate(expression.operands[index], scope); };
    switch (expression.type) {
      case kAttribute:
        return attribute(first, expression.value);
      case kItem:
        return item(first, operand(1));
      case kCall:
        return first.call(evaluate_arguments(expression, scope));
      case kFilter:
        return apply_filter(expression.value.text(), first, evaluate_arguments(expression, scope));
      case kTest:
        return apply_test(expression.value.text(), first, evaluate_arguments(expression, scope));
      case kNot:
        return !first.truth();
      case kBinary:
        return expression.binary(first, operand(1));
      case kAnd:
        return first.truth() ? operand(1) : first;
      case kOr:
        return first.truth() ? first : operand(1);
      case kConditional:
        return operand(first.truth() ? 1 : 2);
      case kComparison:
        return compare(std::move(first), expression, scope);
      default:
        return first;
    }
  }

  bool compare(Value left, const Expression& chain, Scope& scope) {
    for (std::size_t i = 0; i < chain.comparisons.size(); ++i) {
      Value right = evaluate(chain.operands[i + 1], scope);
      if (!chain.comparisons[i](left, right)) {
        return false;
      }
      left = std::move(right);
    }
    return true;
  }

  Values evaluate_operands(const Expression& expression, Scope& scope) {
    const Budget::Allocation allocation(expression.operands.size() * sizeof(Value));
    Values values;
    values.reserve(expression.operands.size());
    for (const Expression& operand : expression.operands) {
      values.push_back(evaluate(operand, scope));
    }
    return values;
  }

  Arguments evaluate_arguments(const Expression& call, Scope& scope) {
    Arguments arguments;
    for (const Expression& operand : std::span(call.operands).subspan(1)) {
      const Value value = evaluate(operand, scope);
      if (operand.type == Expression::Type::kKeyword) {
        arguments.keywords.emplace_back(operand.value, value);
      } else if (operand.type == Expression::Type::kDoubleStar) {
        std::ranges::copy(value.entries(), std::back_inserter(arguments.keywords));
      } else if (operand.type == Expression::Type::kStar) {
        std::ranges::move(value.collect(), std::back_inserter(arguments.positional));
      } else {
        arguments.positional.push_back(value);
      }
      if (arguments.positional.size() + arguments.keywords.size() > kMaxArguments) {
        throw Error("a call has more than " + std::to_string(kMaxArguments) + " arguments");
      }
    }
    Budget::spend(arguments.keywords.size());
    return arguments;
  }

  static Value make_dict(const Values& keys_and_values) {
    auto dict = std::make_shared<Dict>();
    for (std::size_t i = 0; i < keys_and_values.size(); i += 2) {
      dict->set(keys_and_values[i], keys_and_values[i + 1]);
    }
    return Value::dict(std::move(dict));
  }

  const Dict& variables_;
  std::vector<std::size_t>* message_ends_;
  const Value role_ = "role";
  TextBuffer output_;
  int loops_ = 0;  // That are running.
  Globals globals_;
};

}  // namespace

std::string evaluate_template(const Block& root, const Dict& variables,
                              std::vector<std::size_t>* message_ends) {
  return Evaluator(variables, message_ends).run(root);
}

}  // namespace moerun::jinja
