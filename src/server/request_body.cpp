#include "server/request_body.h"

#include <fmt/core.h>

#include <charconv>
#include <nlohmann/json.hpp>

#include "server/api_error.h"

namespace moerun::server {
namespace {

constexpr std::size_t kEscapeLength = 6;  // Of \uXXXX.

// Copying a value recurses, an object finds its keys by linear search, and a value takes up to 30
// times the memory of its text.
constexpr int kMaxDepth = 100;
constexpr int kMaxMembers = 1024;
constexpr int kMaxValues = 1 << 21;

// Reads a text without building it, and throws if it is not JSON or breaks a limit.
class LimitCheck : public Json::json_sax_t {
 public:
  bool null() override { return count_value(); }
  bool boolean(bool) override { return count_value(); }
  bool number_integer(std::int64_t) override { return count_value(); }
  bool number_unsigned(std::uint64_t) override { return count_value(); }
  bool number_float(double, const std::string&) override { return count_value(); }
  bool string(std::string&) override { return count_value(); }
  bool binary(Json::binary_t&) override { return count_value(); }
  bool start_object(std::size_t) override { return open(); }
  bool start_array(std::size_t) override { return open(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool key(std::string&) override {
    return within(++members_.back(), kMaxMembers, "members in one object");
  }

  bool parse_error(std::size_t, const std::string&, const Json::exception& error) override {
    // The library's message starts with its own code, and ends with any amount of the text.
    const std::string_view why = error.what();
    throw ApiError(400, fmt::format("the request is not valid JSON:{}",
                                    why.substr(why.find(']') + 1, /*n=*/200)));
  }

 private:
  static bool within(std::int64_t count, int limit, std::string_view what) {
    if (count > limit) {
      throw ApiError(400, fmt::format("the request's JSON has more than {} {}", limit, what));
    }
    return true;
  }

  bool count_value() { return within(++values_, kMaxValues, "values"); }

  bool open() {
    members_.push_back(0);
    return within(std::ssize(members_), kMaxDepth, "levels of nesting") && count_value();
  }

  bool close() {
    members_.pop_back();
    return true;
  }

  std::vector<int> members_;  // Of each open object or list.
  int values_ = 0;
};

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
std::string without_lone_surrogates(std::string_view body) {
  constexpr unsigned kHalfMask = 0xfc00;
  constexpr unsigned kHigh = 0xd800;
  constexpr unsigned kLow = 0xdc00;
  std::string text(body);
  for (std::size_t at = text.find('\\'); at != std::string::npos; at = text.find('\\', at + 2)) {
    const unsigned half = escaped_unit(text, at) & kHalfMask;
    if (half == kHigh && (escaped_unit(text, at + kEscapeLength) & kHalfMask) == kLow) {
      at += kEscapeLength;
    } else if (half == kHigh || half == kLow) {
      text.replace(at, kEscapeLength, "\\ufffd");
    }
  }
  return text;
}

}  // namespace

Json parse_request(std::string_view body) {
  const std::string mended = without_lone_surrogates(body);
  body = mended;
  LimitCheck check;
  Json::sax_parse(body, &check);
  Json request = Json::parse(body);
  if (!request.is_object()) {
    throw ApiError(400, "the request must be a JSON object");
  }
  return request;
}

}  // namespace moerun::server
