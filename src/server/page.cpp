#include "server/page.h"

#include <fmt/core.h>

#include <algorithm>

#include "server/api_error.h"
#include "server/page/files.h"

namespace moerun::server {
namespace {

std::string_view type_of(std::string_view name) {
  if (name.ends_with(".js")) {
    return "text/javascript";
  }
  return name.ends_with(".css") ? "text/css" : "text/html";
}

}  // namespace

HttpResponse page_response(std::string_view path) {
  const std::string_view name =
      path == kPagePath ? "index.html" : path.substr(kPageFilesPath.size());
  const auto* const file = std::ranges::find(kPageFiles, name, &PageFile::name);
  if (file == kPageFiles.end()) {
    throw ApiError(404, fmt::format("there is no route {}", path));
  }
  HttpResponse response{.content_type = fmt::format("{}; charset=utf-8", type_of(name)),
                        .body = std::string(file->text)};
  response.headers["Content-Security-Policy"] =
      "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; "
      "base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
  return response;
}

}  // namespace moerun::server
