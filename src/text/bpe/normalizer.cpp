#include "text/bpe/normalizer.h"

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

Rewrites read_normalizer(const Field& field) {
  Rewrites steps(field);
  for (const Field& step : steps_of(field, "normalizers")) {
    steps.add(read_step(step));
  }
  return steps;
}

}  // namespace moerun::bpe
