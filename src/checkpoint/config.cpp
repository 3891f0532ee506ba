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
    static const Json kOpenEnd = {{"__float__", "Infinity"}};
    static const Json kInfinity = HUGE_VAL;
    if (convert(item == kOpenEnd ? kInfinity : item, out.emplace_back())) {
      return kind;
    }
  }
  return std::nullopt;
}

}  // namespace

Config::Config(const std::filesystem::path& file)
    : file_(file.string()), root_(std::make_shared<const Json>(read_json_file(file))) {
  if (!root_->is_object()) {
    fail("{} is not a JSON object", file_);
  }
  index(*root_);
}

void Config::index(const Json& object) {
  auto fields = std::make_shared<Fields>(object.size());
  for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
    fields->emplace(key, &value);
  }
  fields_ = std::move(fields);
}

const Json* Config::field(std::string_view key) const {
  const auto found = fields_->find(key);
  return found == fields_->end() || found->second->is_null() ? nullptr : found->second;
}

bool Config::is_null(std::string_view key) const {
  return fields_->contains(key) && !has(key);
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
  inner.index(*field(key));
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
