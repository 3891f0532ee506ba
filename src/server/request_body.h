#pragma once

#include <string_view>

#include "base/files.h"

namespace moerun::server {

// Throws an Error unless the body is a JSON object within the limits on size and nesting.
Json parse_request(std::string_view body);

}  // namespace moerun::server
