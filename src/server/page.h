// The chat page, whose files are in the program.
#pragma once

#include <string_view>

#include "server/http.h"

namespace moerun::server {

constexpr std::string_view kPagePath = "/";
constexpr std::string_view kPageFilesPath = "/page/";

// For the first path, or a name under the second. Throws an ApiError if there is no such file.
HttpResponse page_response(std::string_view path);

}  // namespace moerun::server
