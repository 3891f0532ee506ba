#include "text/reply/schema.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <span>

#include "base/json_field.h"

namespace moerun::reply {
namespace {

// Of one value's nodes, and of any list in them, so that no schema makes a reply slow to read.
constexpr std::size_t kMaxParts = 256;

// In the order of Type.
constexpr std::array<std::string_view, 7> kTypeNames{"null",   "boolean", "integer", "number",
                                                     "string", "array",   "object"};

unsigned bit(Type type) {
  return 1U << static_cast<unsigned>(type);
}

unsigned bit_named(std::string_view name) {
  const auto* const found = std::ranges::find(kTypeNames, name);
  return found == kTypeNames.end() ? 0 : bit(static_cast<Type>(found - kTypeNames.begin()));
}

// A lone value stands for a list of itself.
std::span<const Json> list_at(const Json& node, std::string_view key) {
  const Json& value = field(node, key);
  if (!value.is_array()) {
    return {&value, value.is_null() ? 0U : 1U};
  }
  return {value.get_ref<const Json::array_t&>().data(), std::min(value.size(), kMaxParts)};
}

unsigned types_of(const Json& node) {
  unsigned types = 0;
  for (const Json& name : list_at(node, "type")) {
    types |= name.is_string() ? bit_named(name.get_ref<const std::string&>()) : 0;
  }
  if (types == 0) {
    for (const Json& value : list_at(node, "enum")) {
      types |= bit_named(value.type_name());
    }
    types |= node.contains("const") ? bit_named(node["const"].type_name()) : 0;
    types |= node.contains("properties") ? bit(Type::object) : 0;
    types |= node.contains("items") ? bit(Type::array) : 0;
  }
  return types | (types != 0 && field(node, "nullable") == true ? bit(Type::null) : 0);
}

// Null unless the reference leads to a place in the same document.
const Json& referred(const Json& root, const Json& reference) {
  static const Json none;
  if (!reference.is_string() || !reference.get_ref<const std::string&>().starts_with('#')) {
    return none;
  }
  try {
    return root.at(Json::json_pointer(reference.get<std::string>().substr(1)));
  } catch (const Json::exception&) {
    return none;
  }
}

}  // namespace

Schema::Schema(const Json& root) : root_(&root) {
  add(root);
}

void Schema::add(const Json& node) {
  if (!node.is_object() || nodes_.size() == kMaxParts || std::ranges::count(nodes_, &node) > 0) {
    return;
  }
  nodes_.push_back(&node);
  types_ |= types_of(node);
  add(referred(*root_, field(node, "$ref")));
  for (const char* key : {"anyOf", "oneOf", "allOf"}) {
    for (const Json& part : list_at(node, key)) {
      add(part);
    }
  }
}

bool Schema::takes(Type type) const {
  const unsigned wanted = bit(type) | (type == Type::integer ? bit(Type::number) : 0);
  return types_ == 0 || (types_ & wanted) != 0;
}

Schema Schema::member(std::string_view key) const {
  Schema schema;
  schema.root_ = root_;
  const bool is_declared = declares(key);
  for (const Json* node : nodes_) {
    if (is_declared) {
      schema.add(field(field(*node, "properties"), key));
    } else if (!node->contains("patternProperties")) {
      schema.add(field(*node, "additionalProperties"));
    }
  }
  return schema;
}

Schema Schema::item() const {
  Schema schema;
  schema.root_ = root_;
  for (const Json* node : nodes_) {
    if (node->contains("prefixItems")) {
      return {};
    }
    schema.add(field(*node, "items"));
  }
  return schema;
}

bool Schema::declares(std::string_view key) const {
  return std::ranges::any_of(
      nodes_, [&](const Json* node) { return !field(field(*node, "properties"), key).is_null(); });
}

std::vector<std::string_view> Schema::declared_keys() const {
  std::vector<std::string_view> keys;
  for (const Json* node : nodes_) {
    if (const Json& properties = field(*node, "properties"); properties.is_object()) {
      for (const auto& [key, schema] : properties.get_ref<const Json::object_t&>()) {
        if (keys.size() < kMaxParts && std::ranges::count(keys, key) == 0) {
          keys.emplace_back(key);
        }
      }
    }
  }
  return keys;
}

std::vector<std::string_view> Schema::required_keys() const {
  std::vector<std::string_view> keys;
  bool is_first = true;
  for (const Json* node : nodes_) {
    if (!node->contains("required") && !node->contains("properties")) {
      continue;
    }
    std::vector<std::string_view> common;
    for (const Json& key : list_at(*node, "required")) {
      if (key.is_string() &&
          (is_first || std::ranges::count(keys, key.get_ref<const std::string&>()) > 0)) {
        common.emplace_back(key.get_ref<const std::string&>());
      }
    }
    keys = std::move(common);
    is_first = false;
  }
  return keys;
}

bool Schema::lists_all_keys() const {
  const auto lists = [](const Json* node) { return !field(*node, "properties").empty(); };
  const auto describes_others = [](const Json* node) {
    const Json& others = field(*node, "additionalProperties");
    return others.is_object() || others == true || node->contains("patternProperties");
  };
  return std::ranges::any_of(nodes_, lists) && std::ranges::none_of(nodes_, describes_others);
}

}  // namespace moerun::reply
