// From the reasoning effort that a client asks for to one that the template knows.
#pragma once

#include <array>
#include <bitset>
#include <functional>
#include <string>
#include <string_view>

#include "base/files.h"

namespace moerun::chat {

inline constexpr std::array<std::string_view, 7> kEfforts{"none", "minimal", "low", "medium",
                                                          "high", "xhigh",   "max"};

struct EffortScale {
  std::bitset<kEfforts.size()> known;
  bool rejects_others = false;
};

// `render` gives the template's text for an effort, or nothing if the template rejects it.
EffortScale find_effort_scale(const std::function<std::string(std::string_view)>& render);

// The request's `chat_template_kwargs`, with what its `reasoning_effort` implies.
Json template_variables(const Json& request, const EffortScale& scale);

}  // namespace moerun::chat
