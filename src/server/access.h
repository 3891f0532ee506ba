// Who may use the server: the API keys, and what pages of other sites may do.
//
// Any page that the user opens can send requests to a local port. With a key it can do nothing, so
// every origin is let in. Without one, two things are refused: a request from another origin that
// the user has not allowed, and one to a public name, which a site may have pointed at this machine
// to become the same origin.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/http.h"

namespace moerun::server {

struct Access {
  std::vector<std::string> keys;     // None is empty.
  std::vector<std::string> origins;  // Each as `parse_origin` gives it.
  std::string host;                  // As the user named it.
  bool is_on_loopback = true;

  // Each throws an ApiError. The second returns which key the request has, or 0 if there are none.
  void check_site(const HttpRequest& request) const;
  [[nodiscard]] std::size_t check_key(const HttpRequest& request) const;

  // The value of Access-Control-Allow-Origin for the request; empty for none.
  [[nodiscard]] std::string_view allowed_origin(const HttpRequest& request) const;
};

// The text without the blanks around it. Throws an Error that names `source` if there is no key, or
// one that no header could carry.
std::string parse_key(std::string_view text, std::string_view source);

// One such key a line. A # that starts a line, or follows a blank, starts a comment.
std::vector<std::string> parse_keys(std::string_view text, std::string_view source);

// As a browser sends it. Throws an Error if the text is no origin.
std::string parse_origin(std::string_view text);

}  // namespace moerun::server
