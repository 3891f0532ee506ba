#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "checkpoint/config.h"
#include "model/description.h"

namespace moerun {

struct RopeOptions {
  double default_theta = 10000;
  // The default `partial_rotary_factor`. A family that leaves this unset turns whole heads alone.
  std::optional<double> default_share{};
  bool adjacent_pairs = false;  // Elements 2i and 2i + 1 turn together.
  // For a family whose RoPE differs by layer: the part of `rope_parameters` to read.
  std::string_view layer_type{};
  double default_proportion = 0;  // If not 0, RoPE is `proportional` where the config has none.
};

struct Positions {
  Rope rope;  // Of the first elements of a stored head alone, if the others do not turn.
  int max_context = 0;
  bool adjacent_pairs = false;
};

// A head as backends see it.
struct HeadLayout {
  RopePtr rope;
  std::vector<int> order;  // For each element as backends pair them, its index in a stored head.
  int turned = 0;          // The first so many elements of a stored head turn.

  [[nodiscard]] int size() const { return static_cast<int>(order.size()); }
};

// The head must have room for the elements that turn.
HeadLayout head_layout(const Positions& positions, int head_size);

// Reads plain, linear, llama3, YaRN, LongRoPE or proportional RoPE from `rope_scaling` and
// `rope_theta`, or from the newer `rope_parameters`. Throws an Error for any other kind. `context`
// is 0 for the model's own.
Positions read_positions(const Config& config, int head_size, const RopeOptions& options,
                         int context);

}  // namespace moerun
