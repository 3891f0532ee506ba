#include "server/json.h"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>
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

const char* error_type(int status, Dialect dialect) {
  switch (status) {
    case 401:
      return "authentication_error";
    case 403:
      return "permission_error";
    case 404:
      return "not_found_error";
    case 413:
      return dialect == Dialect::anthropic ? "request_too_large" : "invalid_request_error";
    case 429:
      return "rate_limit_error";
    case 500:
    case 503:
      return dialect == Dialect::anthropic ? "api_error" : "server_error";
    default:
      return "invalid_request_error";
  }
}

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

std::string json_text(const Json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

std::string valid_text(std::string_view bytes) {
  const std::string quoted = json_text(bytes);
  return Json::parse(std::string_view(quoted)).get<std::string>();
}

std::string ApiError::json_text(Dialect dialect) const {
  Json error = {{"message", what()}, {"type", error_type(status, dialect)}};
  if (dialect == Dialect::anthropic) {
    return server::json_text({{"type", "error"}, {"error", error}});
  }
  error["param"] = param.empty() ? Json() : Json(param);
  error["code"] = code.empty() ? Json() : Json(code);
  return server::json_text({{"error", error}});
}

Field::Field(const Json& value, std::string path) : value_(&value), path_(std::move(path)) {}

Field::operator bool() const {
  return !value_->is_null();
}

bool Field::is_text() const {
  return value_->is_string();
}

bool Field::is_list() const {
  return value_->is_array();
}

Field Field::operator[](std::string_view name) const {
  static const Json absent;
  if (*this && !value_->is_object()) {
    reject("must be an object");
  }
  const auto found = value_->find(name);
  return Field(found == value_->end() ? absent : *found,
               fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", name));
}

std::vector<Field> Field::items() const {
  if (*this && !is_list()) {
    reject("must be a list");
  }
  std::vector<Field> elements;
  elements.reserve(value_->size());
  for (const Json& element : *value_) {
    elements.emplace_back(element, fmt::format("{}[{}]", path_, elements.size()));
  }
  return elements;
}

std::vector<Field> Field::one_or_more() const {
  return *this && !is_list() ? std::vector{*this} : items();
}

const std::string& Field::text() const {
  if (!is_text()) {
    reject("must be a string");
  }
  return value_->get_ref<const std::string&>();
}

std::string Field::text_or(std::string_view fallback) const {
  return *this ? text() : std::string(fallback);
}

bool Field::flag_or(bool fallback) const {
  if (*this && !value_->is_boolean()) {
    reject("must be true or false");
  }
  return *this ? value_->get<bool>() : fallback;
}

double Field::number(double lowest, double highest) const {
  if (!value_->is_number() || value_->get<double>() < lowest || value_->get<double>() > highest) {
    reject(fmt::format("must be a number from {} to {}", lowest, highest));
  }
  return value_->get<double>();
}

bool Field::is_whole_from(int lowest) const {
  return value_->is_number() && value_->get<double>() >= lowest &&
         std::trunc(value_->get<double>()) == value_->get<double>();
}

int Field::integer(int lowest) const {
  if (!is_whole_from(lowest)) {
    reject(fmt::format("must be a whole number, {} or more", lowest));
  }
  return static_cast<int>(std::min<double>(value_->get<double>(), std::numeric_limits<int>::max()));
}

int Field::integer(int lowest, int highest) const {
  if (!is_whole_from(lowest) || value_->get<double>() > highest) {
    reject(fmt::format("must be a whole number from {} to {}", lowest, highest));
  }
  return value_->get<int>();
}

void Field::reject(std::string_view complaint) const {
  throw ApiError(400, fmt::format("'{}' {}", path_, complaint), path_);
}

}  // namespace moerun::server
