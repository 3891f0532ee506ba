#include "server/request_body.h"

#include <charconv>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace moerun::server {
namespace {

constexpr std::size_t kEscapeLength = 6;  // Of \uXXXX.

constexpr JsonLimits kRequestLimits{.values = 1 << 21, .depth = 100, .members = 1024};

// The UTF-16 unit of a \uXXXX escape at that place, or 0.
unsigned escaped_unit(std::string_view text, std::size_t at) {
  unsigned unit = 0;
  if (at + kEscapeLength <= text.size() && text.substr(at).starts_with("\\u")) {
    std::from_chars(&text[at + 2], &text[at] + kEscapeLength, unit, 16);
  }
  return unit;
}

// JavaScript writes half of a surrogate pair for a string that was cut inside an emoji. Refusing it
// would fail every later turn of that conversation.
void replace_lone_surrogates(std::string& text) {
  constexpr unsigned kHalfMask = 0xfc00;
  constexpr unsigned kHigh = 0xd800;
  constexpr unsigned kLow = 0xdc00;
  for (std::size_t at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 2)) {
    const unsigned half = escaped_unit(text, at) & kHalfMask;
    if (half == kHigh && (escaped_unit(text, at + kEscapeLength) & kHalfMask) == kLow) {
      at += kEscapeLength;
    } else if (half == kHigh || half == kLow) {
      text.replace(at, kEscapeLength, "\\ufffd");
    }
  }
}

}  // namespace

Json parse_request(std::string body) {
  replace_lone_surrogates(body);
  Json request = parse_json(body, "the request", kRequestLimits);
  if (!request.is_object()) {
    throw Error("the request must be a JSON object");
  }
  return request;
}

}  // namespace moerun::server
