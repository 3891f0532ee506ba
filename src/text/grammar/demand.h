// What a request demands of the form of a reply.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/json_field.h"

namespace moerun {

// Its fields are places in a document, which outlives it.
struct ReplyDemand {
  enum class Form : std::uint8_t { schema, regex, choice, grammar };

  struct Answer {
    Form form = Form::schema;
    Field source;           // A schema, an expression, a list of texts, or EBNF.
    bool is_strict = true;  // Or else what a schema has that cannot be enforced is left out.
  };

  struct Tool {
    std::string name;
    Field parameters;  // A schema. If it is absent, there are none.
    bool is_strict = false;
  };

  std::optional<Answer> answer{};
  std::vector<Tool> tools{};     // Those that may be called.
  bool restricts_tools = false;  // The prompt shows others too.
  bool forces_call = false;
  bool allows_one_call = false;
  std::optional<int> reasoning_budget{};  // In tokens.

  // Whether it says anything of what follows the reasoning.
  [[nodiscard]] bool binds_content() const;

  // These read a field in the words of either OpenAI's APIs or Anthropic's, and throw a FieldError
  // if it is bad. An absent one changes nothing.

  // As `response_format`. `is_strict` is for a schema that does not say.
  void read_format(const Field& format, bool is_strict = false);

  // The tools of a chat completion.
  void read_functions(const Field& functions);

  // After the tools.
  void read_tool_choice(const Field& choice);

  // There can be only one.
  void set_answer(Answer given);
};

// Whether a `tool_choice` lets the model call tools.
bool allows_tools(const Field& tool_choice);

}  // namespace moerun
