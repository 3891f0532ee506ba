// The fixed tables that GGUF's IQ types draw their weights from. Device code includes this file.
#pragma once

#include <cstdint>

namespace moerun {

// Each row has kWidth values, of which each is one of a few levels, chosen by kBits bits.
template <int kRows, int kWidth, int kBits>
struct Grid {
  std::int8_t levels[1 << kBits];
  std::uint16_t rows[kRows];

  [[nodiscard]] constexpr int at(int row, int index) const {
    return levels[rows[row] >> (kBits * index) & ((1 << kBits) - 1)];
  }
};

}  // namespace moerun
