// Writing an answer's JSON.
#pragma once

#include <string>
#include <string_view>

#include "base/files.h"

namespace moerun::server {

// On one line, with U+FFFD for bytes that are not UTF-8.
std::string json_text(const Json& value);

// The bytes as `json_text` would give them to a client.
std::string valid_text(std::string_view bytes);

}  // namespace moerun::server
