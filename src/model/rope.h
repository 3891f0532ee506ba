#pragma once

#include "checkpoint/config.h"
#include "model/description.h"

namespace moerun {

struct Positions {
  Rope rope;
  int max_context = 0;
};

// Reads plain, linear, llama3 or YaRN RoPE from `rope_scaling` and `rope_theta`, or from the newer
// `rope_parameters`. Throws an Error for any other kind.
Positions read_positions(const Config& config, int head_size, double default_theta);

}  // namespace moerun
