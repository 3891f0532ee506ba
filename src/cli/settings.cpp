#include "cli/settings.h"

#include <algorithm>
#include <limits>

#include "cli/values.h"
#include "engine/capacity.h"
#include "runner/generation_config.h"

namespace moerun::cli {
namespace {

constexpr std::string_view kDefault = "default";

std::string with_dashes(std::string name) {
  std::ranges::replace(name, '_', '-');
  return name;
}

template <class Number>
std::optional<Number> setting_within(std::string_view value, Number lowest, Number highest) {
  return value == kDefault ? std::nullopt : std::optional(number_within(value, lowest, highest));
}

}  // namespace

std::string settings_text(const ConversationOptions& options, const SamplingRule& rule) {
  std::string text;
  const auto add = [&](std::string_view name, const auto& value) {
    text += fmt::format("{}{:20}{}", text.empty() ? "" : "\n", name, value);
  };
  for (const SamplingParameter& parameter : kSamplingParameters) {
    add(with_dashes(std::string(parameter.name)), rule.*parameter.field);
  }
  add("top-k", rule.top_k);
  add("seed", options.sampling.seed ? std::to_string(*options.sampling.seed) : "default");
  add("max-tokens", options.max_tokens ? std::to_string(*options.max_tokens) : "default");
  const char* const think = options.think == true ? "on" : "off";
  add("think", options.think ? think : kDefault);
  return text;
}

void change_setting(ConversationOptions& options, std::string name, std::string_view value) {
  name = with_dashes(std::move(name));
  for (int index = 0; index < std::ssize(kSamplingParameters); ++index) {
    const SamplingParameter& parameter = kSamplingParameters.at(index);
    if (name == with_dashes(std::string(parameter.name))) {
      if (const auto number = setting_within(value, parameter.lowest, parameter.highest)) {
        options.sampling.parameters[index] = static_cast<float>(*number);
      } else {
        options.sampling.parameters.erase(index);
      }
      return;
    }
  }
  if (name == "top-k") {
    options.sampling.top_k = setting_within(value, 0, kMaxContext);
  } else if (name == "seed") {
    options.sampling.seed =
        setting_within<std::uint64_t>(value, 0, std::numeric_limits<std::uint64_t>::max());
  } else if (name == "max-tokens") {
    options.max_tokens = setting_within(value, 1, kMaxContext);
  } else if (name == "think") {
    options.think = value == kDefault ? std::nullopt : std::optional(is_on(value));
  } else {
    fail("{} is not a setting; /set lists them", name);
  }
}

}  // namespace moerun::cli
