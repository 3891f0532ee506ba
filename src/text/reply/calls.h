// The text of a tool call, without the tags around it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/reply_parser.h"

namespace moerun::reply {

inline constexpr std::string_view kFunctionStart = "<function=";
inline constexpr std::string_view kFunctionEnd = "</function>";

// Reads any of these, where `tools` is as in ReplyFormat. Gives nothing if it does not parse.
//
//   {"name": "f", "arguments": {"k": "v"}}, or a list of them
//   [f(k="v"), g()]
//   <function=f><parameter=k>v</parameter></function>
std::vector<ReplyEvent> parse_calls(std::string_view text, const Json& tools);

// An object of arguments, as JSON.
std::optional<std::string> parse_arguments(std::string_view text);

std::vector<std::string> tool_names(const Json& tools);

}  // namespace moerun::reply
