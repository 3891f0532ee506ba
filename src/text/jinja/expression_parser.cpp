#include "text/jinja/expression_parser.h"

#include <algorithm>

#include "text/jinja/printing.h"

namespace moerun::jinja {
namespace {

struct Arithmetic {
  std::string_view symbol;
  int precedence;
  BinaryOperator apply;
};

// In Jinja even ** groups to the left.
constexpr Arithmetic kArithmetic[] = {
    {"+", 0, add},    {"-", 0, subtract},      {"~", 1, concatenate}, {"*", 2, multiply},
    {"/", 2, divide}, {"//", 2, floor_divide}, {"%", 2, modulo},      {"**", 3, power}};

// A sign is a product with 1 or -1, but only of a number.
Value with_sign(const Value& number, const Value& sign) {
  if (!number.is_number()) {
    number.reject("a number after the sign");
  }
  return multiply(number, sign);
}

void check_nesting(int nesting, int line) {
  if (nesting > kMaxNesting) {
    throw LineError(line,
                    "the template nests more than " + std::to_string(kMaxNesting) + " levels deep");
  }
}

}  // namespace

ExpressionParser::Level::Level(ExpressionParser& parser) : parser_(parser) {
  check_nesting(++parser.nesting_, parser.peek().line);
}

const Token& ExpressionParser::peek(std::size_t ahead) const {
  return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
}

const Token& ExpressionParser::advance() {
  const Token& token = peek();
  ++position_;
  return token;
}

bool ExpressionParser::at(std::string_view text, std::size_t ahead) const {
  const Token& token = peek(ahead);
  return (token.type == Token::Type::kName || token.type == Token::Type::kSymbol) &&
         token.value.text() == text;
}

bool ExpressionParser::accept(std::string_view text) {
  const bool found = at(text);
  position_ += found ? 1 : 0;
  return found;
}

void ExpressionParser::expect(std::string_view text) {
  if (!accept(text)) {
    reject("'" + std::string(text) + "'");
  }
}

Value ExpressionParser::expect_name() {
  if (peek().type != Token::Type::kName) {
    reject("a name");
  }
  return advance().value;
}

void ExpressionParser::reject(const std::string& expected) const {
  const std::string found = peek().type == Token::Type::kEnd
                                ? "the end of the template"
                                : "'" + std::string(to_string(peek().value).text()) + "'";
  throw LineError(peek().line, "expected " + expected + ", found " + found);
}

template <class... Operands>
Expression ExpressionParser::node(Type type, Operands&&... operands) {
  Expression parent{.type = type, .line = tokens_[position_ - 1].line};
  (attach(parent, std::forward<Operands>(operands)), ...);
  return parent;
}

void ExpressionParser::attach(Expression& parent, Expression operand) {
  parent.height = std::max(parent.height, operand.height + 1);
  check_nesting(parent.height, peek().line);
  parent.operands.push_back(std::move(operand));
}

Expression ExpressionParser::literal(Value value) {
  Expression constant = node(Type::kLiteral);
  constant.value = std::move(value);
  return constant;
}

Expression ExpressionParser::variable() {
  Value name = expect_name();
  Expression named = node(Type::kVariable);
  named.value = std::move(name);
  return named;
}

Expression ExpressionParser::comma_separated(const std::function<Expression()>& element) {
  Expression first = element();
  if (!at(",")) {
    return first;
  }
  Expression tuple = node(Type::kTuple, std::move(first));
  while (accept(",") && !at(")") && !at("}}") && !at("%}")) {
    attach(tuple, element());
  }
  return tuple;
}

Expression ExpressionParser::expressions(bool allow_conditional) {
  return comma_separated([&] { return allow_conditional ? expression() : disjunction(); });
}

Expression ExpressionParser::target() {
  const Level level(*this);
  return comma_separated([this] {
    if (accept("(")) {
      Expression inner = target();
      expect(")");
      return inner;
    }
    Expression name = variable();
    if (!accept(".")) {
      return name;
    }
    Expression field = node(Type::kAttribute, std::move(name));
    field.value = expect_name();
    return field;
  });
}

Expression ExpressionParser::expression() {
  const Level level(*this);
  Expression result = disjunction();
  while (accept("if")) {
    Expression condition = disjunction();
    Expression otherwise = accept("else") ? expression() : literal(Value());
    result =
        node(Type::kConditional, std::move(condition), std::move(result), std::move(otherwise));
  }
  return result;
}

Expression ExpressionParser::disjunction() {
  Expression left = conjunction();
  while (accept("or")) {
    left = node(Type::kOr, std::move(left), conjunction());
  }
  return left;
}

Expression ExpressionParser::conjunction() {
  Expression left = negation();
  while (accept("and")) {
    left = node(Type::kAnd, std::move(left), negation());
  }
  return left;
}

Expression ExpressionParser::negation() {
  if (!accept("not")) {
    return comparison();
  }
  const Level level(*this);
  return node(Type::kNot, negation());
}

Expression ExpressionParser::comparison() {
  Expression chain = node(Type::kComparison, arithmetic(0));
  while (peek().type == Token::Type::kSymbol || peek().type == Token::Type::kName) {
    const bool is_not_in = at("not") && at("in", 1);
    const Comparison compare = find_comparison(is_not_in ? "not in" : peek().value.text());
    if (compare == nullptr) {
      break;
    }
    position_ += is_not_in ? 2 : 1;
    chain.comparisons.push_back(compare);
    attach(chain, arithmetic(0));
  }
  return std::move(chain.comparisons.empty() ? chain.operands.front() : chain);
}

Expression ExpressionParser::arithmetic(int precedence) {
  Expression left = filtered(unary());
  while (true) {
    const auto* found =
        std::ranges::find_if(kArithmetic, [this](const Arithmetic& a) { return at(a.symbol); });
    if (found == std::end(kArithmetic) || found->precedence < precedence) {
      return left;
    }
    const int line = advance().line;
    left = node(Type::kBinary, std::move(left), arithmetic(found->precedence + 1));
    left.binary = found->apply;
    left.line = line;
  }
}

Expression ExpressionParser::unary() {
  if (!at("-") && !at("+")) {
    return postfixed(primary());
  }
  const Level level(*this);
  const int sign = advance().value.text() == "-" ? -1 : 1;
  Expression product = node(Type::kBinary, unary(), literal(sign));
  product.binary = with_sign;
  return product;
}

Expression ExpressionParser::primary() {
  if (peek().type == Token::Type::kNumber) {
    return literal(advance().value);
  }
  if (peek().type == Token::Type::kString) {
    std::string text;
    while (peek().type == Token::Type::kString) {
      text += advance().value.text();
    }
    return literal(text);
  }
  if (accept("true") || accept("True")) {
    return literal(true);
  }
  if (accept("false") || accept("False")) {
    return literal(false);
  }
  if (accept("none") || accept("None")) {
    return literal(Value::none());
  }
  if (accept("[")) {
    return collection(Type::kList, "]");
  }
  if (accept("{")) {
    return collection(Type::kDict, "}");
  }
  if (accept("(")) {
    Expression inner = at(")") ? node(Type::kTuple) : expressions();
    expect(")");
    return inner;
  }
  if (peek().type != Token::Type::kName) {
    reject("an expression");
  }
  return variable();
}

Expression ExpressionParser::collection(Type type, std::string_view close) {
  Expression elements = node(type);
  while (!accept(close)) {
    attach(elements, expression());
    if (type == Type::kDict) {
      expect(":");
      attach(elements, expression());
    }
    if (!at(close)) {
      expect(",");
    }
  }
  return elements;
}

Expression ExpressionParser::postfixed(Expression subject) {
  while (true) {
    if (accept("[")) {
      subject = subscript(std::move(subject));
    } else if (at("(")) {
      subject = with_arguments(node(Type::kCall, std::move(subject)));
    } else if (!accept(".")) {
      return subject;
    } else if (peek().value.is(Kind::kInt)) {
      subject = node(Type::kItem, std::move(subject), primary());
    } else {
      subject = node(Type::kAttribute, std::move(subject));
      subject.value = expect_name();
    }
  }
}

Expression ExpressionParser::subscript(Expression subject) {
  const auto bound = [this] { return at(":") || at("]") ? literal(Value::none()) : expression(); };
  Expression access = node(Type::kItem, std::move(subject), at(":") ? bound() : expression());
  if (accept(":")) {
    access.type = Type::kSlice;
    attach(access, bound());
    accept(":");
    attach(access, bound());
  }
  expect("]");
  return access;
}

Expression ExpressionParser::filtered(Expression subject) {
  while (true) {
    if (accept("|")) {
      subject = filters(std::move(subject));
    } else if (accept("is")) {
      subject = test(std::move(subject));
    } else {
      return subject;
    }
  }
}

Expression ExpressionParser::filters(Expression subject) {
  do {
    subject = node(Type::kFilter, std::move(subject));
    subject.value = expect_name();
    if (at("(")) {
      subject = with_arguments(std::move(subject));
    }
  } while (accept("|"));
  return subject;
}

Expression ExpressionParser::test(Expression subject) {
  const bool is_negated = accept("not");
  Expression check = node(Type::kTest, std::move(subject));
  check.value = expect_name();
  const bool starts_value = peek().type != Token::Type::kSymbol || at("[") || at("{");
  if (at("(")) {
    check = with_arguments(std::move(check));
  } else if (starts_value && !at("else") && !at("or") && !at("and")) {
    attach(check, postfixed(primary()));
  }
  return is_negated ? node(Type::kNot, std::move(check)) : std::move(check);
}

Expression ExpressionParser::with_arguments(Expression call) {
  expect("(");
  while (!accept(")")) {
    const Type previous = call.operands.back().type;
    if (at("*") || at("**")) {
      const Type type = advance().value.text() == "*" ? Type::kStar : Type::kDoubleStar;
      attach(call, node(type, expression()));
    } else if (at("=", 1) || previous >= Type::kKeyword) {
      Value name = expect_name();
      expect("=");
      attach(call, node(Type::kKeyword, expression()));
      call.operands.back().value = std::move(name);
    } else {
      attach(call, expression());
    }
    if (!at(")")) {
      expect(",");
    }
  }
  return call;
}

}  // namespace moerun::jinja
