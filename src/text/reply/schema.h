#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/files.h"

namespace moerun::reply {

// An integer is a number with no fraction.
enum class Type : std::uint8_t { null, boolean, integer, number, string, array, object };

// What a JSON schema says of a value's type and members, through `$ref`, `anyOf`, `oneOf` and
// `allOf`. It guides a reader and validates nothing, so what it cannot follow allows anything.
class Schema {
 public:
  Schema() = default;
  // The JSON outlives this.
  explicit Schema(const Json& root);

  [[nodiscard]] bool takes(Type type) const;

  [[nodiscard]] Schema member(std::string_view key) const;
  [[nodiscard]] Schema item() const;

  [[nodiscard]] bool declares(std::string_view key) const;
  [[nodiscard]] std::vector<std::string_view> declared_keys() const;
  // Those that every alternative requires.
  [[nodiscard]] std::vector<std::string_view> required_keys() const;
  // Whether it lists its members, and describes no others.
  [[nodiscard]] bool lists_all_keys() const;

 private:
  void add(const Json& node);

  const Json* root_ = nullptr;
  std::vector<const Json*> nodes_;  // The schema, and all that it refers to or combines.
  unsigned types_ = 0;              // A bit for each Type that a node names.
};

}  // namespace moerun::reply
