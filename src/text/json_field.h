// Reading a request's JSON, with errors that name the field.
#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/files.h"

namespace moerun {

// Null if the field is absent, or if `object` is no object.
const Json& field(const Json& object, std::string_view name);

struct FieldError : Error {
  FieldError(const std::string& message, std::string field_path)
      : Error(message), path(std::move(field_path)) {}

  std::string path;  // Such as "messages[2].role".
};

// A place in a request, which outlives it. Null counts as absent. What reads a value throws a
// FieldError if it is of another type or, unless there is a fallback, absent.
class Field {
 public:
  explicit Field(const Json& value, std::string path = "");

  explicit operator bool() const;
  [[nodiscard]] bool is_text() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const Json& json() const { return *value_; }

  // A member of an object. Those of an absent object are absent.
  Field operator[](std::string_view name) const;

  // The elements of a list. An absent list has none.
  [[nodiscard]] std::vector<Field> items() const;

  // As `items`, but any other value stands for a list of itself.
  [[nodiscard]] std::vector<Field> one_or_more() const;

  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] std::string text_or(std::string_view fallback) const;
  [[nodiscard]] bool flag_or(bool fallback) const;
  [[nodiscard]] double number(double lowest, double highest) const;

  // Without `highest`, a number too large for an int becomes the largest one.
  [[nodiscard]] int integer(int lowest) const;
  [[nodiscard]] int integer(int lowest, int highest) const;

  // The message is this field's name and then the complaint.
  [[noreturn]] void reject(std::string_view complaint) const;

 private:
  [[nodiscard]] bool is_whole_from(int lowest) const;

  const Json* value_;
  std::string path_;
};

}  // namespace moerun
