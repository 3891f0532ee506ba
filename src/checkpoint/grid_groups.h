// Reads the formats whose weights are signed rows of a grid. format.h has their bytes.
#pragma once

#include <cstdint>

#include "checkpoint/format.h"

namespace moerun {

// The weights of a group are the header's d, times `steps` of their 16 columns, times `values`.
struct GridGroup {
  std::int8_t values[kGridGroup];
  float steps[kGridGroup / 16];
};

// `codes` and `scales` are those of one group.
GridGroup read_grid_group(Encoding encoding, const std::uint8_t* codes, const std::uint8_t* scales);

}  // namespace moerun
