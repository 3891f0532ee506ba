#pragma once

#include <cstddef>
#include <cstdint>

namespace moerun {

constexpr std::size_t kMaxJsonBytes = 50'000'000;

// Of parse_json. Within the defaults, any text takes a few seconds and under 1 GB.
struct JsonLimits {
  std::size_t values = 1 << 20;    // A value takes many times the bytes of its text.
  std::size_t depth = 200;         // Copying and printing a value recurse.
  std::size_t members = SIZE_MAX;  // Of one object, whose look-ups are linear.
};

}  // namespace moerun
