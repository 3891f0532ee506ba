// Takes plain text files apart.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace moerun::cli {

// The pieces between the separators, empty ones included.
std::vector<std::string_view> split(std::string_view text, std::string_view separators);

// Without what Windows adds: a byte order mark, and the CR of each CRLF.
std::string plain_text(std::string_view text);

}  // namespace moerun::cli
