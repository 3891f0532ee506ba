// Writing an answer's JSON.
#pragma once

#include <string>
#include <string_view>

#include "base/files.h"

namespace moerun::server {

// On one line, with U+FFFD for bytes that are not UTF-8.
std::string json_text(const Json& value);

// The text of an object that has a member, with a comma in place of its closing brace. So members
// that are already text can follow.
std::string open_object(const Json& object);

// An upper bound on what `json_text` writes for these bytes of a string.
std::size_t most_json_bytes(std::string_view bytes);

// The bytes as `json_text` would give them to a client.
std::string valid_text(std::string_view bytes);

}  // namespace moerun::server
