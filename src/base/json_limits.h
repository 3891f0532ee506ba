// The limits of parse_json. Within them, any text takes a few seconds and under 1 GB.
#pragma once

#include <cstddef>

namespace moerun {

constexpr std::size_t kMaxJsonBytes = 50'000'000;
constexpr std::size_t kMaxJsonValues = 1 << 20;  // A value takes many times the bytes of its text.
constexpr std::size_t kMaxJsonDepth = 200;       // Copying and printing a value recurse.

}  // namespace moerun
