// How likely a draft is to be kept, from one request's own counts.
#pragma once

#include <cstdint>

#include "base/numeric.h"

namespace moerun {

class Acceptance {
 public:
  // It starts as if `weight` drafts had been tried, and that share of them kept.
  constexpr Acceptance(double share, double weight) : share_(share), weight_(weight) {}

  [[nodiscard]] double chance() const { return (kept_ + share_ * weight_) / (tried_ + weight_); }

  // Of a draft whose predecessors were all kept.
  void note(bool is_kept) {
    kept_ += is_kept ? 1 : 0;
    tried_ += 1;
  }

  // Leaves that share of the counts, which brings the chance back toward its start.
  void fade(double left) {
    kept_ *= left;
    tried_ *= left;
  }

 private:
  double share_;
  double weight_;
  double kept_ = 0;
  double tried_ = 0;
};

// For `bench`: stands in for a drafter that is right with some probability.
struct SimulatedAcceptance {
  double chance = 0;
  std::uint64_t seed = 0;

  [[nodiscard]] bool is_right_at(int position) const {
    return random_unit(seed, position) < chance;
  }
};

}  // namespace moerun
