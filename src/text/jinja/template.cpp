#include "text/jinja/template.h"

#include "base/fail.h"
#include "text/jinja/builtins.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/parser.h"

namespace moerun::jinja {

Template::Template(std::string_view source, std::string name) : name_(std::move(name)) {
  if (source.size() > kMaxTemplateBytes) {
    fail("{} is longer than {} MiB, the limit for a template", name_, kMaxTemplateBytes >> 20);
  }
  try {
    root_ = std::make_shared<const Block>(parse(source));
  } catch (const Error& error) {
    fail("{}, {}", name_, error.what());
  }
}

std::string Template::render(const Dict& variables, std::int64_t max_steps) const {
  try {
    const Budget budget(max_steps);
    return evaluate_template(*root_, variables);
  } catch (const Rejection& rejection) {
    fail("the chat template rejects the conversation: {}", rejection.what());
  } catch (const Error& error) {
    fail("{}, {}", name_, error.what());
  }
}

}  // namespace moerun::jinja
