// Several residual streams, which an operation sees as one.
#pragma once

#include <span>
#include <vector>

#include "backend/cpu/scratch.h"

namespace moerun::cpu {

class PackedMix {
 public:
  PackedMix(Norm norm, const StreamMix& source, Arena& arena, ThreadPool& pool);
  static ScratchSizes need(const StreamMix& source, const Capacity& capacity);

  // Writes the values of `mixed`, and clears its sums. Returns what each stream gets of a result,
  // [rows, streams], if the mix says that.
  std::vector<float> read(const Machine& machine, const Residual& streams, Scratch& scratch,
                          const Residual& mixed) const;

 private:
  // Multiplies the normed streams by their shares, in place.
  void apply_shares(const Machine& machine, const Inputs& low, const Residual& normed) const;

  Norm norm_;
  std::vector<PackedLinear> inputs_;  // Down, and any inject.
  PackedLinear up_;
};

// Adds the sums of `mixed` to each stream, by the weights that `read` gave.
void add_to_streams(const Machine& machine, const Residual& mixed, std::span<const float> weights,
                    const Residual& streams);

}  // namespace moerun::cpu
