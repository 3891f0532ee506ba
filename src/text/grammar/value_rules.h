// From JSON schemas to the rules of their values, as JSON or in a markup's own notation.
//
// Whatever the rules match is valid, but they do not match all that is: an object has only its
// declared keys, in order, and blanks and digits are bounded.
#pragma once

#include <cstdint>
#include <deque>
#include <map>

#include "text/grammar/scalars.h"
#include "text/markup.h"

namespace moerun::grammar {

enum class Notation : std::uint8_t {
  json,
  python,
  keywords,  // An object as (k=v), whose values are Python's.
  braced,
  elements,  // An object as a markup's elements, whose values are `bare`.
  bare,      // A string as it is, or anything else as JSON, and then the tag that ends it.
};

class ValueRules {
 public:
  // Both outlive this.
  ValueRules(Rules& rules, const Syntax& syntax) : rules_(rules), syntax_(syntax) {}

  // Throws a FieldError that names the place if the schema is invalid, past a limit, has no value
  // of these types, or is strict and cannot be enforced.
  Term of(const Field& root, bool is_strict, Notation notation, Types types = kAnyType);

 private:
  struct Task {
    Shape shape;
    Notation notation;
    Term rule;
    int depth;
  };

  // What stands around the members of an object.
  struct Frame {
    Term open;
    Term separator;
    Term close;
    Term empty;
    Term before_key{};
    Term after_key{};
    Term after_value{};
    Notation values;
    bool quotes_keys = false;
  };

  Term rule_of(Shape shape, Notation notation, int depth);
  void write(const Task& task);
  Term blanks();
  Frame frame_of(Notation notation);
  [[nodiscard]] Term end_of(Notation notation) const;
  [[nodiscard]] Quoting quoting_of(Notation notation) const;
  Term keyword(const Json& value, Notation notation);
  Term key_term(const std::string& key, const Frame& frame, Notation notation);
  Term constant(const Json& value, Notation notation);
  void write_array(const Task& task);
  void write_record(const Task& task, const Frame& frame);
  void write_map(const Task& task, const Frame& frame);
  Term key_of_map(const Task& task, const Frame& frame);

  Rules& rules_;
  const Syntax& syntax_;
  int steps_ = 0;
  std::deque<Task> tasks_;  // Of the schema that is being read, the shallowest first.
  std::map<std::string, Term> known_;
};

}  // namespace moerun::grammar
