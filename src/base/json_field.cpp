#include "base/json_field.h"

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

Field::Field(const Json& value, std::string path, std::string file)
    : value_(&value), path_(std::move(path)), file_(std::move(file)) {}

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
    must_be("an object");
  }
  return member(name, field(*value_, name));
}

Field Field::member(std::string_view name, const Json& value) const {
  return Field(value, fmt::format("{}{}{}", path_, path_.empty() ? "" : ".", name), file_);
}

Field Field::required() const {
  if (!*this) {
    reject_value("it is needed");
  }
  return *this;
}

std::vector<Field> Field::items() const {
  if (*this && !is_list()) {
    must_be("a list");
  }
  std::vector<Field> elements;
  elements.reserve(value_->size());
  for (const Json& element : *value_) {
    elements.emplace_back(element, fmt::format("{}[{}]", path_, elements.size()), file_);
  }
  return elements;
}

std::vector<Field> Field::one_or_more() const {
  return *this && !is_list() ? std::vector{*this} : items();
}

const std::string& Field::text() const {
  if (!is_text()) {
    must_be("a string");
  }
  return value_->get_ref<const std::string&>();
}

std::string Field::text_or(std::string_view fallback) const {
  return *this ? text() : std::string(fallback);
}

bool Field::flag() const {
  if (!value_->is_boolean()) {
    must_be("true or false");
  }
  return value_->get<bool>();
}

bool Field::flag_or(bool fallback) const {
  return *this ? flag() : fallback;
}

double Field::number() const {
  if (!value_->is_number()) {
    must_be("a number");
  }
  return value_->get<double>();
}

double Field::number(double lowest, double highest) const {
  if (!value_->is_number() || value_->get<double>() < lowest || value_->get<double>() > highest) {
    must_be(fmt::format("a number from {} to {}", lowest, highest));
  }
  return value_->get<double>();
}

bool Field::is_whole_from(int lowest) const {
  return value_->is_number() && value_->get<double>() >= lowest &&
         std::trunc(value_->get<double>()) == value_->get<double>();
}

int Field::integer(int lowest) const {
  if (!is_whole_from(lowest)) {
    must_be(fmt::format("a whole number, {} or more", lowest));
  }
  return static_cast<int>(std::min<double>(value_->get<double>(), std::numeric_limits<int>::max()));
}

int Field::integer(int lowest, int highest) const {
  if (!is_whole_from(lowest) || value_->get<double>() > highest) {
    must_be(fmt::format("a whole number from {} to {}", lowest, highest));
  }
  return value_->get<int>();
}

std::string Field::place() const {
  if (file_.empty()) {
    return fmt::format("'{}'", path_);
  }
  return path_.empty() ? file_ : fmt::format("{}: {}", file_, path_);
}

std::string Field::shown() const {
  constexpr std::size_t kLongest = 80;
  const std::string text =
      *this ? value_->dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace)
            : "missing";
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

void Field::reject(std::string_view complaint) const {
  const std::string message = fmt::format("{} {}", place(), complaint);
  if (file_.empty()) {
    throw FieldError(message, path_);
  }
  throw Error(message);
}

void Field::reject_value(std::string_view complaint) const {
  reject(fmt::format("is {}, but {}", shown(), complaint));
}

void Field::unsupported() const {
  reject(fmt::format("is {}, which is not supported", shown()));
}

void Field::must_be(std::string_view kind) const {
  if (file_.empty()) {
    reject(fmt::format("must be {}", kind));
  }
  reject_value(fmt::format("it must be {}", kind));
}

}  // namespace moerun
