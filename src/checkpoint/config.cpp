#include "checkpoint/config.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/fail.h"

namespace moerun {
namespace {

// Each returns what the value should have been, or nothing if it was read.
using Complaint = std::optional<std::string_view>;

Complaint convert(const Json& value, bool& out) {
  if (!value.is_boolean()) {
    return "true or false";
  }
  out = value.get<bool>();
  return std::nullopt;
}

Complaint convert(const Json& value, double& out) {
  if (!value.is_number()) {
    return "a number";
  }
  out = value.get<double>();
  return std::nullopt;
}

Complaint convert(const Json& value, int& out) {
  double number = 0;
  if (convert(value, number) || number != std::floor(number) ||
      std::abs(number) > std::numeric_limits<int>::max()) {
    return "a whole number below 2^31";
  }
  out = static_cast<int>(number);
  return std::nullopt;
}

Complaint convert(const Json& value, std::string& out) {
  if (!value.is_string()) {
    return "a string";
  }
  out = value.get<std::string>();
  return std::nullopt;
}

template <class T>
Complaint convert(const Json& value, std::vector<T>& out) {
  const std::string_view kind = std::is_same_v<T, int>      ? "a list of whole numbers"
                                : std::is_same_v<T, double> ? "a list of numbers"
                                                            : "a list of strings";
  if (!value.is_array()) {
    return kind;
  }
  for (const Json& item : value) {
    // JSON has no infinity. This is how transformers writes the open end of a range.
    const bool infinite = item == Json{{"__float__", "Infinity"}};
    if (convert(infinite ? Json(HUGE_VAL) : item, out.emplace_back())) {
      return kind;
    }
  }
  return std::nullopt;
}

}  // namespace

Config::Config(const std::filesystem::path& file)
    : file_(file.string()), object_(std::make_shared<const Json>(read_json_file(file))) {
  if (!object_->is_object()) {
    fail("{} is not a JSON object", file_);
  }
}

const Json* Config::field(std::string_view key) const {
  const auto found = object_->find(std::string(key));
  return found == object_->end() || found->is_null() ? nullptr : &*found;
}

bool Config::has_section(std::string_view key) const {
  return has(key) && field(key)->is_object();
}

template <class T>
T Config::get(std::string_view key, std::optional<T> fallback) const {
  const Json* const value = field(key);
  if (value == nullptr) {
    if (!fallback) {
      reject(key, "it is needed");
    }
    return *std::move(fallback);
  }
  T result{};
  if (const Complaint kind = convert(*value, result)) {
    reject(key, fmt::format("it must be {}", *kind));
  }
  return result;
}

template bool Config::get(std::string_view, std::optional<bool>) const;
template int Config::get(std::string_view, std::optional<int>) const;
template double Config::get(std::string_view, std::optional<double>) const;
template std::string Config::get(std::string_view, std::optional<std::string>) const;
template std::vector<int> Config::get(std::string_view, std::optional<std::vector<int>>) const;
template std::vector<double> Config::get(std::string_view,
                                         std::optional<std::vector<double>>) const;
template std::vector<std::string> Config::get(std::string_view,
                                              std::optional<std::vector<std::string>>) const;

int Config::size(std::string_view key, std::optional<int> fallback) const {
  const int value = get<int>(key, fallback);
  if (has(key) && (value < 1 || value > kMaxSize)) {
    reject(key, fmt::format("it must be from 1 to {}", kMaxSize));
  }
  return value;
}

double Config::positive(std::string_view key, std::optional<double> fallback) const {
  const auto value = get<double>(key, fallback);
  using Limits = std::numeric_limits<float>;
  if (has(key) && (value < Limits::min() || value > Limits::max())) {
    reject(key, "it must be above zero, and fit a float");
  }
  return value;
}

Config Config::section(std::string_view key) const {
  if (!has_section(key)) {
    reject(key, "it must be an object");
  }
  Config inner = *this;
  inner.scope_ = fmt::format("{}{}.", scope_, key);
  inner.object_ = {object_, field(key)};
  return inner;
}

void Config::reject(std::string_view key, std::string_view complaint) const {
  constexpr std::size_t kLongestShown = 80;
  std::string shown = has(key) ? field(key)->dump(-1, ' ', true) : "missing";
  if (shown.size() > kLongestShown) {
    shown = shown.substr(0, kLongestShown) + "...";
  }
  fail("{}: {}{} is {}, but {}", file_, scope_, key, shown, complaint);
}

}  // namespace moerun
