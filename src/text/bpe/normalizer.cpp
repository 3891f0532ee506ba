#include "text/bpe/normalizer.h"

#include "text/bpe/pattern.h"
#include "text/bpe/unicode.h"

namespace moerun::bpe {
namespace {

Rewrite read_step(const Field& step) {
  const std::string type = step["type"].text();
  if (type == "NFC" || type == "NFD" || type == "NFKC" || type == "NFKD") {
    const NormalForm form{.composed = type.ends_with('C'), .compatibility = type[2] == 'K'};
    return [form](std::string_view text) { return to_normal_form(text, form); };
  }
  if (type == "Prepend") {
    return [prefix = step["prepend"].text()](std::string_view text) {
      return text.empty() ? std::string() : prefix + std::string(text);
    };
  }
  if (type == "Replace") {
    return read_replace(step);
  }
  step["type"].unsupported();
}

}  // namespace

Rewrite read_replace(const Field& step) {
  return [pattern = Pattern::read(step["pattern"]), content = step["content"].text()](
             std::string_view text) { return pattern.replace(text, content); };
}

std::string rewrite_in_turn(const std::vector<Rewrite>& steps, std::string_view text) {
  std::string rewritten(text);
  for (const Rewrite& step : steps) {
    rewritten = step(rewritten);
  }
  return rewritten;
}

Normalizer::Normalizer(const Field& field) {
  for (const Field& step : field.steps("normalizers")) {
    steps_.push_back(read_step(step));
  }
}

}  // namespace moerun::bpe
