#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/json_field.h"

namespace moerun {

// An object of config.json. A null field counts as absent. Every Error names the file and field.
class Config {
 public:
  explicit Config(const std::filesystem::path& file);

  // Errors call the object `name`.
  Config(Json object, const std::string& name);

  [[nodiscard]] bool has(std::string_view key) const { return static_cast<bool>(field(key)); }
  [[nodiscard]] bool has_section(std::string_view key) const;
  [[nodiscard]] bool is_null(std::string_view key) const;
  [[nodiscard]] bool empty() const { return fields_->empty(); }
  [[nodiscard]] std::vector<std::string> keys() const;

  // `key`, unless the object has the field under its other name alone.
  [[nodiscard]] std::string_view spelling(std::string_view key, std::string_view other) const {
    return !has(key) && has(other) ? other : key;
  }

  // T is bool, int, double, std::string, or a vector of ints, doubles or strings.
  template <class T>
  [[nodiscard]] T get(std::string_view key, std::optional<T> fallback = std::nullopt) const;

  // A whole number from 1 to kMaxSize. The fallback is not checked.
  [[nodiscard]] int size(std::string_view key, std::optional<int> fallback = std::nullopt) const;

  // A number above zero that a float holds. The fallback is not checked.
  [[nodiscard]] double positive(std::string_view key,
                                std::optional<double> fallback = std::nullopt) const;

  [[nodiscard]] Config section(std::string_view key) const;

  // The text model's fields: `text_config`, if there is such a section.
  [[nodiscard]] Config text() const { return has("text_config") ? section("text_config") : *this; }

  // Throws "FILE: KEY is VALUE, but `complaint`".
  [[noreturn]] void reject(std::string_view key, std::string_view complaint) const;

  // Rejects a field that is present with any other value than the one that we implement.
  template <class T>
  void allow_only(std::string_view key, const T& value) const {
    if (get<T>(key, value) != value) {
      reject(key, "that is not supported");
    }
  }

  [[nodiscard]] const std::string& file() const { return object_.file(); }

  static constexpr int kMaxSize = 1 << 24;

 private:
  // A quantization block may have thousands of fields, and Json's look-ups are linear.
  using Fields = std::unordered_map<std::string_view, const Json*>;

  void index();
  [[nodiscard]] Field field(std::string_view key) const;

  std::shared_ptr<const Json> root_;
  Field object_;  // It and the fields point into root_.
  std::shared_ptr<const Fields> fields_;
};

}  // namespace moerun
