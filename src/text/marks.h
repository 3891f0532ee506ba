// Noncharacters that a prompt's text holds on its way to tokens. None reaches the model.
#pragma once

#include <string_view>

namespace moerun {

// Breaks up a token's text, and is dropped once tokens have been found.
inline constexpr std::string_view kMark = "\uFDD0";

// Follows that character where it is a part of the text, so no request can forge the pairs below.
inline constexpr std::string_view kKeepMark = "\uFDD1";

// Follows a special token that is the template's own.
inline constexpr std::string_view kOwnMark = "\uFDD0\uFDD2";

// Where a prompt that continues a message ends.
inline constexpr std::string_view kEndMark = "\uFDD0\uFDD3";

}  // namespace moerun
