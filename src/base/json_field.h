// Reading the JSON of a request or a file, with errors that name the field.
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

// A fault in a request. One in a file is a plain Error.
struct FieldError : Error {
  FieldError(const std::string& message, std::string field_path)
      : Error(message), path(std::move(field_path)) {}

  std::string path;  // Such as "messages[2].role".
};

// A place in a document, which outlives it. Null counts as absent. What reads a value throws if it
// is of another type or, unless there is a fallback, absent.
class Field {
 public:
  // Without a `file`, the document is a request.
  explicit Field(const Json& value, std::string path = "", std::string file = "");

  explicit operator bool() const;
  [[nodiscard]] bool is_text() const;
  [[nodiscard]] bool is_list() const;
  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] const std::string& file() const { return file_; }
  [[nodiscard]] const Json& json() const { return *value_; }

  // A member of an object. Those of an absent object are absent.
  Field operator[](std::string_view name) const;

  // The same, for a caller that has an index of the object and has found the value.
  [[nodiscard]] Field member(std::string_view name, const Json& value) const;

  // This field, unless it is absent.
  [[nodiscard]] Field required() const;

  // The elements of a list. An absent list has none.
  [[nodiscard]] std::vector<Field> items() const;

  // As `items`, but any other value stands for a list of itself.
  [[nodiscard]] std::vector<Field> one_or_more() const;

  [[nodiscard]] const std::string& text() const;
  [[nodiscard]] std::string text_or(std::string_view fallback) const;
  [[nodiscard]] bool flag() const;
  [[nodiscard]] bool flag_or(bool fallback) const;
  [[nodiscard]] double number() const;
  [[nodiscard]] double number(double lowest, double highest) const;

  // Without `highest`, a number too large for an int becomes the largest one.
  [[nodiscard]] int integer(int lowest) const;
  [[nodiscard]] int integer(int lowest, int highest) const;

  // To start a message with: "'messages[2].role'", or "model/tokenizer.json: decoder.type".
  [[nodiscard]] std::string place() const;

  // Throws "PLACE `complaint`".
  [[noreturn]] void reject(std::string_view complaint) const;

  // Throws "PLACE is VALUE, but `complaint`".
  [[noreturn]] void reject_value(std::string_view complaint) const;

  // Throws "PLACE is VALUE, which is not supported".
  [[noreturn]] void unsupported() const;

  // Throws that the field must be `kind`, such as "a string". Only a file's value is shown, since
  // a request's may be a user's text.
  [[noreturn]] void must_be(std::string_view kind) const;

 private:
  [[nodiscard]] bool is_whole_from(int lowest) const;
  [[nodiscard]] std::string shown() const;

  const Json* value_;
  std::string path_;
  std::string file_;
};

}  // namespace moerun
