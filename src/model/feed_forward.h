// What reports and timings need to know of a feed-forward block.
#pragma once

#include <cstdint>
#include <variant>

#include "model/description.h"

namespace moerun {

// The routed experts' stacks, or the dense block itself.
inline const GatedMlp& main_mlp(const FeedForward& block) {
  const auto* routed = std::get_if<RoutedExperts>(&block);
  return routed != nullptr ? routed->experts : std::get<GatedMlp>(block);
}

inline std::int64_t one_expert_bytes(const GatedMlp& mlp) {
  return mlp.gate.weight->expert_bytes() + mlp.up.weight->expert_bytes() +
         mlp.down.weight->expert_bytes();
}

}  // namespace moerun
