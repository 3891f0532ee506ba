#pragma once

#include <cstdint>

namespace moerun {

enum class DraftMode : std::uint8_t {
  off,
  automatic,  // Whichever drafter gains most, or none.
  // That drafter alone, with at least one draft whenever it has any.
  ngram,
  mtp,
};

}  // namespace moerun
