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

Template::Template(std::string_view source, std::string name, const Rewrite& rewrite)
    : name_(std::move(name)) {
  require_template_size(source.size(), name_);
  try {
    std::vector<Token> tokens = split_tokens(source);
    for (Token& token : tokens) {
      if (rewrite && (token.type == Token::Type::kText || token.type == Token::Type::kString)) {
        token.value = rewrite(token.value.text());
      }
    }
    root_ = std::make_shared<const Block>(parse(std::move(tokens)));
  } catch (const Error& error) {
    fail("{}, {}", name_, error.what());
  }
}

std::string Template::render(const Dict& variables, std::int64_t max_steps,
                             std::vector<std::size_t>* message_ends) const {
  try {
    const Budget budget(max_steps);
    return evaluate_template(*root_, variables, message_ends);
  } catch (const Rejection& rejection) {
    fail("the chat template rejects the conversation: {}", rejection.what());
  } catch (const Error& error) {
    fail("{}, {}", name_, error.what());
  }
}

}  // namespace moerun::jinja
