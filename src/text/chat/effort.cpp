#include "text/chat/effort.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <optional>

#include "base/json_field.h"

namespace moerun::chat {
namespace {

constexpr int kLevels = kEfforts.size();
constexpr int kNone = 0;
constexpr int kLow = 2;
constexpr int kHigh = 4;

std::optional<int> level_of(const Json& effort) {
  const auto* const found =
      std::ranges::find_if(kEfforts, [&](std::string_view name) { return effort == name; });
  return found == kEfforts.end() ? std::nullopt : std::optional<int>(found - kEfforts.begin());
}

// Of two that are as near, the one on the far side from the middle. Only "none" becomes "none".
std::string_view nearest(int level, const EffortScale& scale) {
  const int outward = level >= kHigh ? 1 : -1;
  for (int distance = 0; distance < kLevels; ++distance) {
    for (const int other : {level + outward * distance, level - outward * distance}) {
      if (other >= std::min(level, kNone + 1) && other < kLevels && scale.known[other]) {
        return kEfforts.at(other);
      }
    }
  }
  return kEfforts.at(level);
}

std::string replaced(std::string text, std::string_view word, std::string_view by) {
  for (std::size_t at = text.find(word); at != text.npos; at = text.find(word, at + by.size())) {
    text.replace(at, word.size(), by);
  }
  return text;
}

}  // namespace

// A template that takes any word, as gpt-oss's does, shows no scale. It knows the three usual
// efforts, and those that it treats unlike nonsense.
EffortScale find_effort_scale(const std::function<std::string(std::string_view)>& render) {
  constexpr std::string_view kNonsense = "probe_effort";
  const std::string for_nonsense = render(kNonsense);
  EffortScale scale;
  scale.rejects_others = for_nonsense.empty();
  for (int level = 0; level < kLevels; ++level) {
    const std::string text = render(kEfforts.at(level));
    const bool is_usual = level >= kLow && level <= kHigh;
    scale.known[level] = !text.empty() && (is_usual || text != replaced(for_nonsense, kNonsense,
                                                                        kEfforts.at(level)));
  }
  return scale;
}

// What the request sets itself wins over what its effort implies, unless it would be rejected.
Json template_variables(const Json& request, const EffortScale& scale) {
  const Field given = Field(request)["chat_template_kwargs"];
  const std::optional<int> own_level = level_of(given["reasoning_effort"].json());
  Json variables = given ? given.json() : Json::object();
  if (own_level && scale.rejects_others) {
    variables["reasoning_effort"] = nearest(*own_level, scale);
  }
  if (const Field effort = Field(request)["reasoning_effort"]) {
    const std::optional<int> level = level_of(effort.json());
    if (!level) {
      effort.must_be("none, minimal, low, medium, high, xhigh or max");
    }
    variables.emplace("reasoning_effort", nearest(*level, scale));
    variables.emplace("enable_thinking", *level != kNone);
  }
  if (field(variables, "enable_thinking") == false) {
    // gpt-oss always reasons, but can be brief.
    variables.emplace("reasoning_effort", nearest(kNone, scale));
  }
  return variables;
}

}  // namespace moerun::chat
