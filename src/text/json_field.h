#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "base/files.h"

namespace moerun {

// Null if the field is absent, or if `object` is no object.
inline const Json& field(const Json& object, const std::string& name) {
  static const Json null;
  const auto found = object.find(name);
  return found == object.end() ? null : *found;
}

}  // namespace moerun
