// What one or more JSON schemas together ask of a value.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_field.h"

namespace moerun::grammar {

inline constexpr int kMaxSchemaDepth = 64;
inline constexpr int kMaxSchemaSteps = 200'000;  // Each is a look at a subschema or a value.
inline constexpr std::size_t kMaxProperties = 1000;

// A set of types has a bit for each.
using Types = unsigned;
inline constexpr Types kNull = 1;
inline constexpr Types kBoolean = 2;
inline constexpr Types kInteger = 4;
inline constexpr Types kFraction = 8;
inline constexpr Types kString = 16;
inline constexpr Types kArray = 32;
inline constexpr Types kObject = 64;
inline constexpr Types kNumber = kInteger | kFraction;
inline constexpr Types kAnyType = 127;

// A subschema with its own `$id`, as in a bundle, is what "#" means within it. This maps each
// `$ref` there to that subschema.
using Bases = std::map<const Json*, const Json*>;
Bases bases_in(const Json& root);

struct Schema {
  Field root;
  bool is_strict = false;
  int* steps = nullptr;  // Of all the schemas of a request.
  Bases bases{};
};

struct Bound {
  long double value = 0;  // Exact for any integer of JSON.
  bool is_exclusive = false;
};

// Of a length or a number of items.
struct Count {
  int least = 0;
  std::optional<int> most{};
};

// The subschemas that all apply to a value, through `$ref` and `allOf`. Every method throws a
// FieldError that names the place if a schema is invalid or past a limit.
class Shape {
 public:
  // Any value of these types. The schema outlives it.
  explicit Shape(const Schema& schema, Types types = kAnyType) : schema_(&schema), types_(types) {}

  void add(const Field& subschema, int depth = 0);

  [[nodiscard]] Shape of_types(Types types) const;

  // Equal for shapes that ask the same for the same reasons.
  [[nodiscard]] std::string identity() const;

  [[nodiscard]] Field place() const;

  // A shape for each way through its first open `anyOf` or `oneOf`, if it has one.
  [[nodiscard]] std::optional<std::vector<Shape>> alternatives() const;

  // The types to write. Where none is named, the keywords show which are meant.
  [[nodiscard]] Types types() const;

  // All that `enum` and `const` leave, if it has either.
  [[nodiscard]] std::optional<std::vector<const Json*>> values() const;

  // The keyword, in each subschema that has it.
  [[nodiscard]] std::vector<Field> all(std::string_view keyword) const;

  [[nodiscard]] std::optional<Bound> lower_bound() const;
  [[nodiscard]] std::optional<Bound> upper_bound() const;
  [[nodiscard]] Count count(std::string_view least_keyword, std::string_view most_keyword) const;

  // How many first items have schemas of their own.
  [[nodiscard]] int prefix_items() const;
  [[nodiscard]] Shape item(int index) const;

  [[nodiscard]] std::vector<std::string> required_keys() const;
  // Those that are declared, in order, and then those that are only required.
  [[nodiscard]] std::vector<std::string> keys() const;
  // Whether it has no such keys, and lets the model choose some.
  [[nodiscard]] bool is_map() const;
  // Without a key, a member of a map.
  [[nodiscard]] Shape member(const std::optional<std::string>& key) const;
  [[nodiscard]] Shape key_of_map() const;

  // Throws if the schema is strict. Otherwise the keyword is left out.
  void cannot_enforce(const Field& keyword, std::string_view why = "") const;
  void cannot_enforce_any(std::initializer_list<std::string_view> keywords,
                          std::string_view why = "") const;

 private:
  struct Node {
    Field schema;
    unsigned chosen = 0;  // A bit for `anyOf`, and one for `oneOf`.
  };

  void take_step() const;
  [[nodiscard]] Field referred(const Field& reference) const;
  [[nodiscard]] bool has_alternatives() const;
  [[nodiscard]] bool admits(const Json& value) const;
  [[nodiscard]] std::optional<std::vector<const Json*>> admitted_values() const;
  [[nodiscard]] bool has_no_value_of(const Shape& other) const;
  [[nodiscard]] bool is_never(const Shape& other) const;
  [[nodiscard]] std::optional<Bound> bound(std::string_view inclusive, std::string_view exclusive,
                                           int sign) const;

  const Schema* schema_;
  std::vector<Node> nodes_;
  Types types_;
};

}  // namespace moerun::grammar
