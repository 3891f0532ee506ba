#include "server/access.h"

#include <strings.h>

#include <algorithm>
#include <cctype>

#include "server/api_error.h"

namespace moerun::server {
namespace {

// Whether a Host header is an address, or a name that nobody outside can point anywhere.
bool is_private(std::string_view authority, std::string_view own_name) {
  std::string name(authority.substr(0, authority.rfind(':')));
  std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
  return name == own_name || name.starts_with('[') || name.find('.') == std::string::npos ||
         name.find_first_not_of("0123456789.") == std::string::npos ||
         name.ends_with(".localhost") || name.ends_with(".local") || name.ends_with(".internal");
}

// Its time does not depend on where the two differ.
bool is_key(std::string_view given, std::string_view key) {
  std::size_t difference = given.size() ^ key.size();
  for (std::size_t index = 0; index < given.size(); ++index) {
    difference |= static_cast<unsigned char>(given[index] ^ key[index % key.size()]);
  }
  return difference == 0;
}

std::string_view bearer_token(std::string_view authorization) {
  constexpr std::string_view kScheme = "Bearer ";
  const std::string scheme(authorization.substr(0, kScheme.size()));
  const bool is_bearer = strcasecmp(scheme.c_str(), std::string(kScheme).c_str()) == 0;
  return is_bearer ? authorization.substr(kScheme.size()) : "";
}

}  // namespace

void Access::check_site(const HttpRequest& request) const {
  if (api_key) {
    return;
  }
  const std::string authority(request.header("host"));
  const std::string_view origin = request.header("origin");
  if (!origin.empty() && origin != "http://" + authority && origin != "https://" + authority) {
    throw ApiError(403, "a page of another origin may use only a server that has an --api-key");
  }
  if ((is_on_loopback || !origin.empty()) && !is_private(authority, host)) {
    throw ApiError(403, "only a server that has an --api-key answers to the name " + authority);
  }
}

void Access::check_key(const HttpRequest& request) const {
  if (api_key && !is_key(bearer_token(request.header("authorization")), *api_key) &&
      !is_key(request.header("x-api-key"), *api_key)) {
    throw ApiError(401, "the API key is missing or wrong", "", "invalid_api_key");
  }
}

}  // namespace moerun::server
