#include "text/jinja/parser.h"

#include <algorithm>

#include "text/jinja/expression_parser.h"
#include "text/jinja/scopes.h"

namespace moerun::jinja {
namespace {

class Parser : private ExpressionParser {
 public:
  using ExpressionParser::ExpressionParser;

  Block whole_template() { return {.statements = statements_until({})}; }

 private:
  using Type = Statement::Type;

  // Stops at the name of one of the closing tags, or at the end if there are none.
  std::vector<Statement> statements_until(std::initializer_list<std::string_view> closers) {
    const Level level(*this);
    std::vector<Statement> statements;
    while (peek().type != Token::Type::kEnd) {
      Statement statement{.line = peek().line};
      if (peek().type == Token::Type::kText) {
        statement.expressions.push_back({.line = statement.line, .value = advance().value});
      } else if (accept("{{")) {
        statement.expressions.push_back(expressions());
        expect("}}");
      } else {
        expect("{%");
        if (std::ranges::any_of(closers, [this](std::string_view name) { return at(name); })) {
          return statements;
        }
        read_tag(statement);
        expect("%}");
      }
      statements.push_back(std::move(statement));
    }
    if (closers.size() > 0) {
      reject("'" + std::string(*closers.begin()) + "'");
    }
    return statements;
  }

  std::vector<Statement> body_until(std::initializer_list<std::string_view> closers) {
    accept(":");
    expect("%}");
    return statements_until(closers);
  }

  // Reads the rest of the opening tag, the body and the name of the closing tag.
  void read_body(Statement& statement, Block block, std::string_view closer) {
    block.statements = body_until({closer});
    statement.blocks.push_back(std::move(block));
    advance();
  }

  // A body that Jinja turns into a function, so that `break` cannot leave it.
  void read_function_body(Statement& statement, Block block, std::string_view closer) {
    const bool was_in_loop = std::exchange(in_loop_, false);
    read_body(statement, std::move(block), closer);
    in_loop_ = was_in_loop;
  }

  void read_tag(Statement& statement) {
    const std::string name(expect_name().text());
    if (name == "if") {
      read_if(statement);
    } else if (name == "for") {
      read_for(statement);
    } else if (name == "set") {
      read_set(statement);
    } else if (name == "macro") {
      read_macro(statement);
    } else if (name == "with") {
      read_with(statement);
    } else if (name == "filter") {
      read_capture(statement, true, "endfilter");
    } else if (name == "generation") {  // Only marks the assistant's text, for training.
      statement.type = Type::kWith;
      read_function_body(statement, {}, "endgeneration");
    } else if (name == "break" || name == "continue") {
      if (!in_loop_) {
        throw LineError(statement.line, "'" + name + "' is outside a loop");
      }
      statement.type = name == "break" ? Type::kBreak : Type::kContinue;
    } else {
      const bool is_closer = name.starts_with("end") || name == "else" || name == "elif";
      throw LineError(statement.line,
                      "the tag '" + name + (is_closer ? "' is misplaced" : "' is not supported"));
    }
  }

  void read_if(Statement& statement) {
    statement.type = Type::kIf;
    do {
      statement.expressions.push_back(expressions(false));
      statement.blocks.push_back({.statements = body_until({"endif", "elif", "else"})});
    } while (accept("elif"));
    if (!accept("endif")) {
      expect("else");
      statement.expressions.push_back({.line = statement.line, .value = true});
      read_body(statement, {}, "endif");
    }
  }

  void read_for(Statement& statement) {
    statement.type = Type::kFor;
    statement.blocks.resize(3);
    Block& body = statement.blocks[Statement::kBody];
    Block& condition = statement.blocks[Statement::kCondition];
    condition.targets = {target()};
    body.targets = {condition.targets[0], {.type = Expression::Type::kVariable, .value = "loop"}};
    expect("in");
    statement.expressions.push_back(expressions(false));
    if (accept("if")) {
      condition.expressions.push_back(expression());
    }
    if (at("recursive")) {
      throw LineError(statement.line, "recursive loops are not supported");
    }
    const bool was_in_loop = std::exchange(in_loop_, true);
    body.statements = body_until({"endfor", "else"});
    in_loop_ = was_in_loop;
    if (accept("else")) {
      statement.blocks[Statement::kOtherwise].statements = body_until({"endfor"});
    }
    expect("endfor");
  }

  void read_set(Statement& statement) {
    statement.target = target();
    if (accept("=")) {
      statement.type = Type::kSet;
      statement.expressions.push_back(expressions());
    } else {
      read_capture(statement, accept("|"), "endset");
    }
  }

  void read_capture(Statement& statement, bool has_filters, std::string_view closer) {
    statement.type = Type::kCapture;
    Expression text{.type = Expression::Type::kCaptured, .line = statement.line};
    Block block;
    block.expressions.push_back(has_filters ? filters(std::move(text)) : std::move(text));
    read_body(statement, std::move(block), closer);
  }

  void read_macro(Statement& statement) {
    statement.type = Type::kMacro;
    statement.target = variable();
    Block block;
    expect("(");
    while (!accept(")")) {
      if (!block.targets.empty()) {
        expect(",");
      }
      block.targets.push_back(variable());
      if (at("=") || !block.expressions.empty()) {
        expect("=");
        block.expressions.push_back(expression());
      }
    }
    read_function_body(statement, std::move(block), "endmacro");
  }

  void read_with(Statement& statement) {
    statement.type = Type::kWith;
    Block block;
    while (!at("%}")) {
      if (!block.targets.empty()) {
        expect(",");
      }
      block.targets.push_back(target());
      expect("=");
      statement.expressions.push_back(expression());
    }
    read_body(statement, std::move(block), "endwith");
  }

  bool in_loop_ = false;
};

}  // namespace

Block parse(std::vector<Token> tokens) {
  Block root = Parser(std::move(tokens)).whole_template();
  resolve_scopes(root);
  return root;
}

}  // namespace moerun::jinja
