#include "text/json_field.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>

namespace moerun {

const Json& field(const Json& object, std::string_view name) {
  static const Json absent;
  const auto found = object.find(name);
  return found == object.end() ? absent : *found;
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
  if (*this && !value_->is_object()) {
    reject("must be an object");
  }
  return Field(field(*value_, name), fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", name));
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
  throw FieldError(fmt::format("'{}' {}", path_, complaint), path_);
}

}  // namespace moerun
