// Who may use the server: the API key, and what pages of other sites may do.
//
// Any page that the user opens can send requests to a local port. With a key it can do nothing, so
// every origin is let in. Without one, two things are refused: a request from another origin, and
// one to a public name, which a site may have pointed at this machine to become the same origin.
#pragma once

#include <optional>
#include <string>

#include "server/http.h"

namespace moerun::server {

struct Access {
  std::optional<std::string> api_key;
  std::string host;  // As the user named it.
  bool is_on_loopback = true;

  // Each throws an ApiError.
  void check_site(const HttpRequest& request) const;
  void check_key(const HttpRequest& request) const;
};

}  // namespace moerun::server
