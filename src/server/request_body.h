#pragma once

#include <string>

#include "base/files.h"

namespace moerun::server {

// Throws an Error unless the body is a JSON object within the limits on size and nesting.
Json parse_request(std::string body);

}  // namespace moerun::server
