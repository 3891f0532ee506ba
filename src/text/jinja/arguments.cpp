#include "text/jinja/arguments.h"

#include <algorithm>

#include "base/fail.h"

namespace moerun::jinja {

std::vector<const Value*> Arguments::match(std::span<const std::string_view> names) const {
  if (positional.size() > names.size()) {
    fail("expected at most {} arguments, found {}", names.size(), positional.size());
  }
  std::vector<const Value*> matched(names.size());
  std::ranges::transform(positional, matched.begin(), [](const Value& value) { return &value; });
  for (const auto& [name, value] : keywords) {
    Budget::spend(names.size());
    const std::size_t index = std::ranges::find(names, name.text()) - names.begin();
    if (index == names.size() || matched[index] != nullptr) {
      fail("unexpected argument '{}'", name.text());
    }
    matched[index] = &value;
  }
  return matched;
}

void Arguments::bind_into(std::span<const Parameter> parameters, std::span<Value> values) const {
  std::vector<std::string_view> names(parameters.size());
  std::ranges::transform(parameters, names.begin(), &Parameter::name);
  const std::vector<const Value*> matched = match(names);
  for (std::size_t i = 0; i < names.size(); ++i) {
    if (matched[i] == nullptr && !parameters[i].fallback) {
      fail("the argument '{}' is missing", names[i]);
    }
    values[i] = matched[i] != nullptr ? *matched[i] : *parameters[i].fallback;
  }
}

const Builtin* find_builtin(std::span<const Builtin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

}  // namespace moerun::jinja
