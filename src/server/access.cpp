#include "server/access.h"

#include <algorithm>
#include <cctype>

#include "base/fail.h"
#include "server/api_error.h"

namespace moerun::server {
namespace {

constexpr std::string_view kBlanks = " \t\r\n";

bool is_blank(std::string_view text) {
  return text.find_first_not_of(kBlanks) == text.npos;
}

std::string lower_case(std::string_view text) {
  std::string lower(text);
  std::ranges::transform(lower, lower.begin(), [](unsigned char c) { return std::tolower(c); });
  return lower;
}

// Whether a Host header is an address, or a name that nobody outside can point anywhere.
bool is_private(std::string_view authority, std::string_view own_name) {
  const std::string name = lower_case(authority.substr(0, authority.rfind(':')));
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
  constexpr std::string_view kScheme = "bearer ";
  const bool is_bearer = lower_case(authorization.substr(0, kScheme.size())) == kScheme;
  return is_bearer ? authorization.substr(kScheme.size()) : "";
}

}  // namespace

void Access::check_site(const HttpRequest& request) const {
  if (!allowed_origin(request).empty()) {
    return;
  }
  const std::string authority(request.header("host"));
  const std::string_view origin = request.header("origin");
  if (!origin.empty() && origin != "http://" + authority && origin != "https://" + authority) {
    throw ApiError(403,
                   "a page of another origin may use only a server that has an --api-key, "
                   "or an --allow-origin for it");
  }
  if ((is_on_loopback || !origin.empty()) && !is_private(authority, host)) {
    throw ApiError(403, "only a server that has an --api-key answers to the name " + authority);
  }
}

std::size_t Access::check_key(const HttpRequest& request) const {
  for (const std::string_view given :
       {bearer_token(request.header("authorization")), request.header("x-api-key")}) {
    const auto found = std::ranges::find_if(keys, [&](auto& key) { return is_key(given, key); });
    if (found != keys.end() || keys.empty()) {
      return found - keys.begin();
    }
  }
  throw ApiError(401, "the API key is missing or wrong", "", "invalid_api_key");
}

std::string_view Access::allowed_origin(const HttpRequest& request) const {
  if (!keys.empty()) {
    return "*";
  }
  const std::string_view origin = request.header("origin");
  return std::ranges::find(origins, origin) == origins.end() ? "" : origin;
}

std::string parse_key(std::string_view text, std::string_view source) {
  if (is_blank(text)) {
    fail("{} has no key", source);
  }
  text.remove_prefix(text.find_first_not_of(kBlanks));
  const std::string_view key = text.substr(0, text.find_last_not_of(kBlanks) + 1);
  if (std::ranges::any_of(key, [](unsigned char byte) { return std::iscntrl(byte) != 0; })) {
    fail("{} has a key with a control character: it must be plain UTF-8 text", source);
  }
  return std::string(key);
}

std::vector<std::string> parse_keys(std::string_view text, std::string_view source) {
  constexpr std::string_view kByteOrderMark = "\xef\xbb\xbf";
  text.remove_prefix(text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0);
  std::vector<std::string> keys;
  while (!is_blank(text)) {
    text.remove_prefix(text.find_first_not_of(kBlanks));
    const std::string_view line = text.substr(0, text.find_first_of("\r\n"));
    text.remove_prefix(line.size());
    if (!line.starts_with('#')) {
      keys.push_back(
          parse_key(line.substr(0, std::min(line.find(" #"), line.find("\t#"))), source));
    }
  }
  if (keys.empty()) {
    fail("{} has no key", source);
  }
  return keys;
}

std::string parse_origin(std::string_view text) {
  std::string origin = lower_case(text.substr(0, text.find_last_not_of('/') + 1));
  const std::size_t scheme_end = origin.find("://");
  if (scheme_end == 0 || scheme_end == origin.npos ||
      origin.find_first_of("/*?# ,", scheme_end + 3) != origin.npos) {
    fail("'{}' is not one origin, such as https://chat.example or http://localhost:3000", text);
  }
  const std::string_view usual_port = origin.starts_with("https:") ? ":443" : ":80";
  origin.erase(origin.size() - (origin.ends_with(usual_port) ? usual_port.size() : 0));
  return origin;
}

}  // namespace moerun::server
