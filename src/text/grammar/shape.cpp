#include "text/grammar/shape.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <set>

#include "base/interruption.h"
#include "text/utf8.h"

namespace moerun::grammar {
namespace {

constexpr std::array<std::string_view, 2> kChoices{"anyOf", "oneOf"};

// A larger count is no bound in any context.
constexpr int kHugeCount = 1 << 24;

struct Named {
  std::string_view name;
  Types types;
};

constexpr auto kTypeNames = std::to_array<Named>({{"null", kNull},
                                                  {"boolean", kBoolean},
                                                  {"integer", kInteger},
                                                  {"number", kNumber},
                                                  {"string", kString},
                                                  {"array", kArray},
                                                  {"object", kObject}});

// Those that narrow a value, with the types that they apply to, or 0 for all.
constexpr auto kKeywords = std::to_array<Named>({
    {"enum", 0},
    {"const", 0},
    {"anyOf", 0},
    {"oneOf", 0},
    {"minimum", kNumber},
    {"maximum", kNumber},
    {"exclusiveMinimum", kNumber},
    {"exclusiveMaximum", kNumber},
    {"multipleOf", kNumber},
    {"minLength", kString},
    {"maxLength", kString},
    {"pattern", kString},
    {"format", kString},
    {"items", kArray},
    {"prefixItems", kArray},
    {"unevaluatedItems", kArray},
    {"minItems", kArray},
    {"maxItems", kArray},
    {"uniqueItems", kArray},
    {"contains", kArray},
    {"properties", kObject},
    {"required", kObject},
    {"additionalProperties", kObject},
    {"unevaluatedProperties", kObject},
    {"patternProperties", kObject},
    {"propertyNames", kObject},
    {"minProperties", kObject},
    {"maxProperties", kObject},
    {"dependentRequired", kObject},
    {"dependentSchemas", kObject},
    {"dependencies", kObject},
});

Types types_named(const Field& type) {
  Types types = 0;
  for (const Field& name : type.one_or_more()) {
    const auto* found = std::ranges::find(kTypeNames, name.text(), &Named::name);
    if (found == kTypeNames.end()) {
      name.must_be("null, boolean, integer, number, string, array or object");
    }
    types |= found->types;
  }
  return types;
}

Types type_of(const Json& value) {
  if (value.is_number()) {
    return std::trunc(value.get<double>()) == value.get<double>() ? kInteger : kFraction;
  }
  return std::ranges::find(kTypeNames, value.type_name(), &Named::name)->types;
}

long double exact(const Json& number) {
  if (number.is_number_unsigned()) {
    return number.get<std::uint64_t>();
  }
  return number.is_number_integer() ? static_cast<long double>(number.get<std::int64_t>())
                                    : number.get<double>();
}

const Json::object_t& members_of(const Field& object) {
  if (!object.json().is_object()) {
    object.must_be("an object");
  }
  if (object.json().size() > kMaxProperties) {
    object.reject(fmt::format("has more than {} members", kMaxProperties));
  }
  return object.json().get_ref<const Json::object_t&>();
}

// A step of a JSON pointer in a URI, without the escapes of either.
std::string unescaped(std::string_view step) {
  std::string name;
  for (std::size_t index = 0; index < step.size(); ++index) {
    const std::string_view next = step.substr(index + 1, 2);
    unsigned code = 0;
    if (step[index] == '%' && next.size() == 2 &&
        std::from_chars(next.begin(), next.end(), code, 16).ptr == next.end()) {
      name += static_cast<char>(code);
      index += 2;
    } else if (step[index] == '~' && !next.empty()) {
      name += step[++index] == '1' ? '/' : '~';
    } else {
      name += step[index];
    }
  }
  return name;
}

Field prefix_of(const Field& schema) {
  return schema[schema["items"].is_list() ? "items" : "prefixItems"];
}

void add_bases(const Json& value, const Json* base, Bases& bases) {
  if (!value.is_structured()) {
    return;
  }
  if (const auto reference = value.find("$ref"); base != nullptr && reference != value.end()) {
    bases[&*reference] = base;
  }
  for (const Json& part : value) {
    const auto id = part.find("$id");
    const bool is_base =
        id != part.end() && id->is_string() && !id->get_ref<const std::string&>().starts_with('#');
    add_bases(part, is_base ? &part : base, bases);
  }
}

}  // namespace

Bases bases_in(const Json& root) {
  Bases bases;
  add_bases(root, nullptr, bases);
  return bases;
}

void Shape::take_step() const {
  if (++*schema_->steps > kMaxSchemaSteps) {
    schema_->root.reject(
        fmt::format("is too large: reading it takes more than {} steps", kMaxSchemaSteps));
  }
  check_interruption();
}

void Shape::add(const Field& subschema, int depth) {
  take_step();
  const Json& json = subschema.json();
  if (json.is_boolean()) {
    types_ = json.get<bool>() ? types_ : 0;
    return;
  }
  if (!json.is_object()) {
    subschema.must_be("a schema, which is an object, true or false");
  }
  std::ignore = members_of(subschema);
  if (depth > kMaxSchemaDepth) {
    subschema.reject(fmt::format("refers to itself, or is over {} levels deep", kMaxSchemaDepth));
  }
  if (std::ranges::any_of(nodes_, [&](const Node& node) { return &node.schema.json() == &json; })) {
    return;
  }
  for (const char* keyword : {"not", "if", "$dynamicRef", "$recursiveRef"}) {
    if (const Field given = subschema[keyword]) {
      cannot_enforce(given);
    }
  }
  if (const Field type = subschema["type"]) {
    types_ &= types_named(type);
  }
  if (std::ranges::any_of(kKeywords, [&](const Named& one) { return json.contains(one.name); })) {
    if (std::ssize(nodes_) == kMaxSchemaDepth) {
      subschema.reject(fmt::format("is one of over {} schemas of one value", kMaxSchemaDepth));
    }
    nodes_.push_back({subschema});
  }
  if (const Field reference = subschema["$ref"]) {
    add(referred(reference), depth + 1);
  }
  for (const Field& part : subschema["allOf"].items()) {
    add(part, depth + 1);
  }
}

Field Shape::referred(const Field& reference) const {
  std::string_view rest = reference.text();
  if (rest != "#" && !rest.starts_with("#/")) {
    reference.reject("must point into the same schema, as #/$defs/NAME does");
  }
  const auto base = schema_->bases.find(&reference.json());
  Field place = base == schema_->bases.end()
                    ? schema_->root
                    : Field(*base->second, reference.path(), reference.file());
  for (rest.remove_prefix(1); !rest.empty();) {
    const std::string_view step = rest.substr(1, rest.find('/', 1) - 1);
    rest.remove_prefix(step.size() + 1);
    std::size_t index = 0;
    const bool is_index = std::from_chars(step.begin(), step.end(), index).ptr == step.end();
    if (place.is_list() && is_index && index < place.json().size()) {
      place = Field(place.json()[index], fmt::format("{}[{}]", place.path(), index), place.file());
    } else if (place.json().is_object() && place[unescaped(step)]) {
      place = place[unescaped(step)];
    } else {
      reference.reject("points to nothing");
    }
  }
  return place;
}

Shape Shape::of_types(Types types) const {
  Shape narrower = *this;
  narrower.types_ &= types;
  return narrower;
}

std::string Shape::identity() const {
  std::string text = std::to_string(types_);
  for (const Node& node : nodes_) {
    text += fmt::format(" {}:{}", static_cast<const void*>(&node.schema.json()), node.chosen);
  }
  return text;
}

Field Shape::place() const {
  return nodes_.empty() ? schema_->root : nodes_.back().schema;
}

bool Shape::has_alternatives() const {
  return std::ranges::any_of(nodes_, [](const Node& node) {
    return (node.schema[kChoices[0]] && (node.chosen & 1) == 0) ||
           (node.schema[kChoices[1]] && (node.chosen & 2) == 0);
  });
}

std::optional<std::vector<Shape>> Shape::alternatives() const {
  for (std::size_t index = 0; index < nodes_.size() * kChoices.size(); ++index) {
    const Node& node = nodes_[index / kChoices.size()];
    const unsigned bit = 1U << index % kChoices.size();
    const Field list = node.schema[kChoices.at(index % kChoices.size())];
    if (!list || (node.chosen & bit) != 0) {
      continue;
    }
    Shape chosen = *this;
    chosen.nodes_[index / kChoices.size()].chosen |= bit;
    std::vector<Shape> shapes;
    for (const Field& way : list.items()) {
      shapes.emplace_back(chosen).add(way);
    }
    // `oneOf` is `anyOf`, if what is written for one way never fits another.
    for (std::size_t pair = 0;
         bit == 2 && schema_->is_strict && pair < shapes.size() * shapes.size(); ++pair) {
      const Shape& one = shapes[pair / shapes.size()];
      const Shape& other = shapes[pair % shapes.size()];
      if (&one != &other && !one.is_never(other)) {
        cannot_enforce(list, "a value might fit two of its schemas, so use anyOf");
      }
    }
    return shapes;
  }
  return std::nullopt;
}

// Whether the other admits none of this one's listed values.
bool Shape::has_no_value_of(const Shape& other) const {
  const std::optional<std::vector<const Json*>> own = admitted_values();
  return own && std::ranges::none_of(*own, [&](const Json* value) { return other.admits(*value); });
}

bool Shape::is_never(const Shape& other) const {
  take_step();
  const Types common = (has_alternatives() ? types_ : types()) & other.types_;
  if (common == 0 || has_no_value_of(other)) {
    return true;
  }
  if (common != kObject) {
    return false;
  }
  const std::vector<std::string> written = keys();
  const auto is_never_written = [&](const std::string& key) {
    return !has_alternatives() && !is_map() && !admitted_values() &&
           std::ranges::count(written, key) == 0;
  };
  const auto tells_apart = [&](const std::string& key) {
    return member(key).has_no_value_of(other.member(key));
  };
  return std::ranges::any_of(other.required_keys(), is_never_written) ||
         std::ranges::any_of(required_keys(), tells_apart);
}

Types Shape::types() const {
  Types meant = 0;
  for (const Named& keyword : kKeywords) {
    meant |= types_ != kAnyType || all(keyword.name).empty() ? 0 : keyword.types;
  }
  return meant == 0 ? types_ : meant;
}

// By its type, lists, bounds and length alone.
bool Shape::admits(const Json& value) const {
  const auto is_equal = [&](const Json& listed) {
    take_step();
    return listed == value;
  };
  const auto lists = [&](const Node& node) {
    const Json& json = node.schema.json();
    const Json& list = field(json, "enum");
    // Looking a value up in its own list would take quadratic time.
    const bool is_from_list = list.is_array() && !list.empty() &&
                              !std::less()(&value, &list.front()) &&
                              !std::less()(&list.back(), &value);
    return (!json.contains("const") || is_equal(json["const"])) &&
           (list.is_null() || is_from_list || std::ranges::any_of(list, is_equal));
  };
  take_step();
  if ((type_of(value) & types_) == 0 || !std::ranges::all_of(nodes_, lists)) {
    return false;
  }
  if (value.is_string()) {
    const Count length = count("minLength", "maxLength");
    const auto own = static_cast<int>(count_characters(value.get_ref<const std::string&>()));
    return own >= length.least && own <= length.most.value_or(own);
  }
  const auto keeps = [&](const std::optional<Bound>& limit, int sign) {
    return !limit || (exact(value) == limit->value ? !limit->is_exclusive
                                                   : sign * exact(value) > sign * limit->value);
  };
  return !value.is_number() || (keeps(lower_bound(), 1) && keeps(upper_bound(), -1));
}

std::optional<std::vector<const Json*>> Shape::admitted_values() const {
  for (const Node& node : nodes_) {
    const Json& json = node.schema.json();
    std::vector<const Json*> values;
    if (json.contains("const")) {
      values.push_back(&json["const"]);
    } else if (const Field list = node.schema["enum"]) {
      if (!list.is_list()) {
        list.must_be("a list");
      }
      for (const Json& value : list.json()) {
        values.push_back(&value);
      }
    } else {
      continue;
    }
    std::erase_if(values, [this](const Json* value) { return !admits(*value); });
    return values;
  }
  return std::nullopt;
}

std::optional<std::vector<const Json*>> Shape::values() const {
  std::optional<std::vector<const Json*>> listed = admitted_values();
  if (!listed) {
    return listed;
  }
  constexpr std::string_view kWhy = "it stands beside enum or const";
  cannot_enforce_any({"pattern", "multipleOf"}, kWhy);
  for (const Named& keyword : kKeywords) {
    const auto is_bound = [&](const Json* value) { return type_of(*value) == keyword.types; };
    if (keyword.types >= kArray && std::ranges::any_of(*listed, is_bound)) {
      cannot_enforce_any({keyword.name}, kWhy);
    }
  }
  return listed;
}

std::vector<Field> Shape::all(std::string_view keyword) const {
  std::vector<Field> found;
  for (const Node& node : nodes_) {
    if (const Json& value = field(node.schema.json(), keyword); !value.is_null()) {
      found.push_back(node.schema.member(keyword, value));
    }
  }
  return found;
}

// The tightest. `sign` is 1 for a lower bound, and -1 for an upper one.
std::optional<Bound> Shape::bound(std::string_view inclusive, std::string_view exclusive,
                                  int sign) const {
  std::optional<Bound> tightest;
  const auto tighten = [&](const Field& limit, bool is_exclusive) {
    std::ignore = limit.number();
    const long double value = exact(limit.json());
    if (!tightest || sign * value > sign * tightest->value ||
        (value == tightest->value && is_exclusive)) {
      tightest = {value, is_exclusive};
    }
  };
  for (const Node& node : nodes_) {
    const Field open = node.schema[exclusive];  // In the fourth draft, it is a flag of the other.
    if (const Field closed = node.schema[inclusive]) {
      tighten(closed, open.json() == true);
    }
    if (open && !open.json().is_boolean()) {
      tighten(open, /*is_exclusive=*/true);
    }
  }
  return tightest;
}

std::optional<Bound> Shape::lower_bound() const {
  return bound("minimum", "exclusiveMinimum", 1);
}

std::optional<Bound> Shape::upper_bound() const {
  return bound("maximum", "exclusiveMaximum", -1);
}

Count Shape::count(std::string_view least_keyword, std::string_view most_keyword) const {
  Count range;
  for (const Field& least : all(least_keyword)) {
    range.least = std::max(range.least, least.integer(0, kHugeCount));
  }
  for (const Field& most : all(most_keyword)) {
    if (most.integer(0) < range.most.value_or(kHugeCount)) {
      range.most = most.integer(0);
    }
  }
  return range;
}

int Shape::prefix_items() const {
  std::size_t most = 0;
  for (const Node& node : nodes_) {
    const Field prefix = prefix_of(node.schema);
    if (prefix.json().size() > kMaxProperties) {
      prefix.reject(fmt::format("has more than {} items", kMaxProperties));
    }
    most = std::max(most, prefix.items().size());
  }
  return static_cast<int>(most);
}

Shape Shape::item(int index) const {
  Shape shape(*schema_);
  for (const Node& node : nodes_) {
    const Field prefix = prefix_of(node.schema);
    const Field rest = node.schema[node.schema["items"].is_list() ? "additionalItems" : "items"];
    if (std::cmp_less(index, prefix.json().size())) {
      shape.add(prefix.items()[index]);
    } else if (rest) {
      shape.add(rest);
    } else if (const Field last = node.schema["unevaluatedItems"];
               last && index >= prefix_items() && all("items").empty()) {
      shape.add(last);
    }
  }
  return shape;
}

std::vector<std::string> Shape::required_keys() const {
  std::vector<std::string> keys;
  for (const Field& list : all("required")) {
    if (list.json().size() > kMaxProperties) {
      list.reject(fmt::format("has more than {} items", kMaxProperties));
    }
    for (const Field& key : list.items()) {
      take_step();
      keys.push_back(key.text());
    }
  }
  return keys;
}

std::vector<std::string> Shape::keys() const {
  std::vector<std::string> keys;
  for (const Field& properties : all("properties")) {
    for (const auto& [key, schema] : members_of(properties)) {
      take_step();
      keys.push_back(key);
    }
  }
  std::ranges::move(required_keys(), std::back_inserter(keys));
  std::set<std::string> seen;
  std::erase_if(keys, [&](const std::string& key) { return !seen.insert(key).second; });
  return keys;
}

bool Shape::is_map() const {
  const auto is_open = [](const Field& others) { return others.json() != false; };
  return keys().empty() && (all("properties").empty() || !all("patternProperties").empty() ||
                            std::ranges::any_of(all("additionalProperties"), is_open));
}

Shape Shape::member(const std::optional<std::string>& key) const {
  const auto declares = [&](const Field& properties) {
    return key && properties.json().contains(*key);
  };
  const bool is_declared = std::ranges::any_of(all("properties"), declares);
  Shape shape(*schema_);
  for (const Node& node : nodes_) {
    const Field properties = node.schema["properties"];
    const Field patterns = node.schema["patternProperties"];
    if (declares(properties)) {
      shape.add(properties[*key]);
    } else if (!key && patterns && !members_of(patterns).empty()) {
      shape.add(patterns[members_of(patterns).front().first]);
    } else if (const Field others = node.schema["additionalProperties"]) {
      shape.add(others);
    } else if (const Field last = node.schema["unevaluatedProperties"];
               last && !is_declared && all("additionalProperties").empty()) {
      shape.add(last);
    }
  }
  return shape;
}

Shape Shape::key_of_map() const {
  Shape shape(*schema_, kString);
  for (const Field& names : all("propertyNames")) {
    shape.add(names);
  }
  return shape;
}

void Shape::cannot_enforce(const Field& keyword, std::string_view why) const {
  if (schema_->is_strict) {
    keyword.reject(fmt::format("cannot be enforced{}{}", why.empty() ? "" : ": ", why));
  }
}

void Shape::cannot_enforce_any(std::initializer_list<std::string_view> keywords,
                               std::string_view why) const {
  for (const std::string_view keyword : keywords) {
    for (const Field& given : all(keyword)) {
      cannot_enforce(given, why);
    }
  }
}

}  // namespace moerun::grammar
