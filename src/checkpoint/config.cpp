#include "checkpoint/config.h"

#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/fail.h"

namespace moerun {
namespace {

void read(const Field& field, bool& out) {
  out = field.flag();
}

void read(const Field& field, double& out) {
  out = field.number();
}

void read(const Field& field, int& out) {
  out = field.integer(-std::numeric_limits<int>::max(), std::numeric_limits<int>::max());
}

void read(const Field& field, std::string& out) {
  out = field.text();
}

template <class T>
void read(const Field& field, std::vector<T>& out) {
  // JSON has no infinity. This is how transformers writes the open end of a range.
  static const Json kOpenEnd = {{"__float__", "Infinity"}};
  for (const Field& item : field.items()) {
    if constexpr (std::is_same_v<T, double>) {
      out.push_back(item.json() == kOpenEnd ? HUGE_VAL : item.number());
    } else {
      read(item, out.emplace_back());
    }
  }
}

}  // namespace

Config::Config(const std::filesystem::path& file) : Config(read_json_file(file), file.string()) {}

Config::Config(Json object, const std::string& name)
    : root_(std::make_shared<const Json>(std::move(object))), object_(*root_, "", name) {
  if (!root_->is_object()) {
    object_.reject("is not a JSON object");
  }
  index();
}

void Config::index() {
  auto fields = std::make_shared<Fields>(object_.json().size());
  for (const auto& [key, value] : object_.json().get_ref<const Json::object_t&>()) {
    fields->emplace(key, &value);
  }
  fields_ = std::move(fields);
}

Field Config::field(std::string_view key) const {
  static const Json absent;
  const auto found = fields_->find(key);
  return object_.member(key, found == fields_->end() ? absent : *found->second);
}

std::vector<std::string> Config::keys() const {
  std::vector<std::string> names;
  for (const auto& member : object_.json().get_ref<const Json::object_t&>()) {
    names.push_back(member.first);
  }
  return names;
}

bool Config::is_null(std::string_view key) const {
  return fields_->contains(key) && !has(key);
}

bool Config::has_section(std::string_view key) const {
  return field(key).json().is_object();
}

template <class T>
T Config::get(std::string_view key, std::optional<T> fallback) const {
  const Field value = field(key);
  if (!value && fallback) {
    return *std::move(fallback);
  }
  T result{};
  read(value.required(), result);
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
    field(key).must_be("an object");
  }
  Config inner = *this;
  inner.object_ = field(key);
  inner.index();
  return inner;
}

void Config::reject(std::string_view key, std::string_view complaint) const {
  field(key).reject_value(complaint);
}

}  // namespace moerun
