#include "text/jinja/template.h"

#include "base/fail.h"
#include "text/jinja/builtins.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/parser.h"

namespace moerun::jinja {

void require_template_size(std::size_t bytes, std::string_view name) {
  if (bytes > kMaxTemplateBytes) {
    fail("{} is longer than {} MiB, the limit for a template", name, kMaxTemplateBytes >> 20);
  }
}

Template::Template(std::string_view source, std::string name) : name_(std::move(name)) {
  require_template_size(source.size(), name_);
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
