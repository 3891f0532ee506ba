#include "text/jinja/scopes.h"

#include <map>

namespace moerun::jinja {
namespace {

// Calls `visit` for each variable, with whether the expression assigns it.
void for_each_variable(Expression& expression, bool is_target,
                       const std::function<void(Expression&, bool)>& visit) {
  if (expression.type == Expression::Type::kVariable) {
    visit(expression, is_target);
  }
  for (Expression& operand : expression.operands) {
    for_each_variable(operand, is_target && expression.type == Expression::Type::kTuple, visit);
  }
}

class Resolver {
 public:
  Resolver(Block& block, const Resolver* outer, bool in_macro)
      : block_(block), outer_(outer), in_macro_(in_macro) {}

  void run() {
    for (Expression& target : block_.targets) {
      note(target, true, false);
    }
    for (Expression& expression : block_.expressions) {
      note(expression, false, false);
    }
    note(block_.statements, false);
    for (Expression* variable : variables_) {
      variable->address = *find(variable->value);
    }
    for (const auto& [inner, is_macro] : inner_scopes_) {
      Resolver(*inner, this, in_macro_ || is_macro).run();
    }
  }

 private:
  [[nodiscard]] std::optional<Address> find(const Value& name) const {
    int hops = 0;
    for (const Resolver* scope = this; scope != nullptr; scope = scope->outer_, ++hops) {
      if (const auto found = scope->indices_.find(name.text()); found != scope->indices_.end()) {
        return Address{hops, found->second};
      }
    }
    return std::nullopt;
  }

  void note(std::vector<Statement>& statements, bool is_conditional) {
    for (Statement& statement : statements) {
      for (Expression& expression : statement.expressions) {
        note(expression, false, is_conditional);
      }
      if (statement.target) {
        note(*statement.target, true, is_conditional);
      }
      for (Block& block : statement.blocks) {
        if (statement.type == Statement::Type::kIf) {
          note(block.statements, true);
        } else {
          inner_scopes_.emplace_back(&block, statement.type == Statement::Type::kMacro);
        }
      }
    }
  }

  void note(Expression& expression, bool is_target, bool is_conditional) {
    for_each_variable(expression, is_target, [&](Expression& variable, bool is_assigned) {
      variables_.push_back(&variable);
      const std::optional<Address> known = find(variable.value);
      if (known && (known->hops == 0 || !is_assigned)) {
        return;
      }
      const std::string_view name = variable.value.text();
      if (in_macro_ && !is_assigned &&
          (name == "varargs" || name == "kwargs" || name == "caller")) {
        throw LineError(variable.line, "'" + std::string(name) + "' is not supported in a macro");
      }
      const auto start = known                            ? Slot::Start::kOuterScope
                         : is_assigned && !is_conditional ? Slot::Start::kUndefined
                                                          : Slot::Start::kContext;
      indices_.emplace(name, block_.slots.size());
      block_.slots.push_back({variable.value, start, known.value_or(Address())});
    });
  }

  Block& block_;
  const Resolver* outer_;
  bool in_macro_;
  std::map<std::string_view, int> indices_;
  std::vector<Expression*> variables_;
  std::vector<std::pair<Block*, bool>> inner_scopes_;  // And whether each is a macro.
};

}  // namespace

void resolve_scopes(Block& root) {
  Resolver(root, nullptr, false).run();
}

}  // namespace moerun::jinja
