#pragma once

#include <string_view>

namespace moerun {

// Removes the prefix if it is there.
inline bool take_prefix(std::string_view& text, std::string_view prefix) {
  const bool is_there = text.starts_with(prefix);
  text.remove_prefix(is_there ? prefix.size() : 0);
  return is_there;
}

}  // namespace moerun
