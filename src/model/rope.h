#pragma once

#include <vector>

#include "checkpoint/config.h"
#include "model/description.h"

namespace moerun {

struct RopeOptions {
  double default_theta = 10000;
  // The default `partial_rotary_factor`. A family that leaves this at 1 allows no other.
  double default_share = 1;
  bool adjacent_pairs = false;  // Elements 2i and 2i + 1 turn together.
};

struct Positions {
  Rope rope;
  int max_context = 0;
  int turned = 0;  // The first so many elements of a stored head turn.
  // For each element of a head as backends pair them, its index in a stored head.
  std::vector<int> head_order{};
};

// Reads plain, linear, llama3, YaRN or LongRoPE from `rope_scaling` and `rope_theta`, or from the
// newer `rope_parameters`. Throws an Error for any other kind. `context` is 0 for the model's own.
Positions read_positions(const Config& config, int head_size, const RopeOptions& options,
                         int context);

}  // namespace moerun
