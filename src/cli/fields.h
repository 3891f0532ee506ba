// Takes plain text files apart.
#pragma once

#include <string_view>
#include <vector>

namespace moerun::cli {

// The pieces between the separators, empty ones included.
std::vector<std::string_view> split(std::string_view text, std::string_view separators);

// The lines of a file, without a byte order mark or their endings, be those LF or CRLF.
std::vector<std::string_view> lines_of(std::string_view text);

}  // namespace moerun::cli
