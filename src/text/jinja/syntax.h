// The tree of a parsed template.
#pragma once

#include <string>
#include <vector>

#include "base/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/value.h"

namespace moerun::jinja {

// An Error that knows its line in the template.
class LineError : public Error {
 public:
  LineError(int line, const std::string& message)
      : Error("line " + std::to_string(line) + ": " + message) {}
};

// Where a variable lives: `index` in the scope that is `hops` outside the current one.
struct Address {
  int hops = 0;
  int index = 0;
};

using BinaryOperator = Value (*)(const Value& left, const Value& right);

struct Expression {
  // The comments give the operands.
  enum class Type {
    kLiteral,
    kVariable,
    kList,       // The elements.
    kTuple,      // The elements.
    kDict,       // Keys and values in turn.
    kAttribute,  // The subject.
    kItem,       // The subject and the key.
    kSlice,      // The subject, the start, the stop and the step.
    kCall,       // The function, then the arguments.
    kFilter,     // The subject, then the arguments.
    kTest,       // The subject, then the arguments.
    kNot,        // One.
    kBinary,     // Two, and so for `and` and `or`.
    kAnd,
    kOr,
    kComparison,   // Two or more, with one of `comparisons` between each pair.
    kConditional,  // The condition, and the values if true and if false.
    kCaptured,     // The text of the block that a chain of filters applies to.

    // Only among arguments, where no plain one may follow them. Each has one operand.
    kKeyword,
    kStar,
    kDoubleStar,
  };

  Type type = Type::kLiteral;
  int line = 0;
  int height = 1;
  Value value{};  // The literal, or the name of the variable, attribute, filter, test or keyword.
  std::vector<Expression> operands{};
  std::vector<Comparison> comparisons{};
  BinaryOperator binary = nullptr;
  Address address{};
};

// A variable of a scope, and what it holds on entry.
struct Slot {
  enum class Start { kUndefined, kOuterScope, kContext };

  Value name;
  Start start;
  Address outer{};
};

struct Statement;

struct Block {
  std::vector<Expression> targets{};      // What is bound on entry: parameters, loop variables.
  std::vector<Expression> expressions{};  // Evaluated inside: defaults, or a loop's condition.
  std::vector<Statement> statements;
  std::vector<Slot> slots{};
};

struct Statement {
  // Each block is a scope, except those of an `if`.
  enum class Type {
    kPrint,    // Prints expression 0.
    kIf,       // Block i runs if expression i is the first that is true.
    kFor,      // Over expression 0, with the blocks of LoopPart.
    kSet,      // Assigns expression 0 to the target.
    kCapture,  // Assigns the block's filtered text to the target, or prints it if there is none.
    kMacro,    // Assigns the block, as a function, to the target.
    kWith,     // Binds the block's targets to the expressions.
    kBreak,
    kContinue,
  };
  enum LoopPart { kBody, kCondition, kOtherwise };

  Type type = Type::kPrint;
  int line = 0;
  std::vector<Expression> expressions{};
  std::vector<Block> blocks{};
  std::optional<Expression> target{};
};

}  // namespace moerun::jinja
