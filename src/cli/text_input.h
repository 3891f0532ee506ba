#pragma once

#include <string>
#include <string_view>

namespace moerun::cli {

constexpr std::string_view kStandardInput = "-";

// The text of a file or of standard input, without its last line feed or what Windows adds. Throws
// an Error that names it if it is not UTF-8 text, or is longer than any context.
std::string read_text(const std::string& name);

}  // namespace moerun::cli
