#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/lexer.h"
#include "text/jinja/syntax.h"

namespace moerun::jinja {

// A position among a template's tokens, and the grammar of its expressions.
class ExpressionParser {
 public:
  explicit ExpressionParser(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  // One level of nesting in the template.
  class Level {
   public:
    explicit Level(ExpressionParser& parser);
    ~Level() { --parser_.nesting_; }
    Level(const Level&) = delete;
    Level& operator=(const Level&) = delete;

   private:
    ExpressionParser& parser_;
  };

  [[nodiscard]] const Token& peek(std::size_t ahead = 0) const;
  const Token& advance();

  // Whether the token is this name or symbol.
  [[nodiscard]] bool at(std::string_view text, std::size_t ahead = 0) const;
  bool accept(std::string_view text);
  void expect(std::string_view text);
  Value expect_name();
  [[noreturn]] void reject(const std::string& expected) const;

  Expression expression();

  // One expression, or several with commas as a tuple. Without `allow_conditional`, stops at `if`.
  Expression expressions(bool allow_conditional = true);

  Expression variable();

  // What a loop or `set` assigns to: a variable, a namespace's attribute, or a tuple of these.
  Expression target();

  // Applies `name(arguments)` to the subject, and then each filter that follows a bar.
  Expression filters(Expression subject);

 private:
  using Type = Expression::Type;

  template <class... Operands>
  Expression node(Type type, Operands&&... operands);
  void attach(Expression& parent, Expression operand);
  Expression literal(Value value);

  Expression comma_separated(const std::function<Expression()>& element);
  Expression disjunction();
  Expression conjunction();
  Expression negation();
  Expression comparison();
  Expression arithmetic(int precedence);
  Expression unary();
  Expression primary();
  Expression collection(Type type, std::string_view close);
  Expression postfixed(Expression subject);
  Expression subscript(Expression subject);
  Expression filtered(Expression subject);
  Expression test(Expression subject);
  Expression with_arguments(Expression call);

  std::vector<Token> tokens_;
  std::size_t position_ = 0;
  int nesting_ = 0;
};

}  // namespace moerun::jinja
