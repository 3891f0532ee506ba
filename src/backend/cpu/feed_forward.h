#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/cpu/scratch.h"

namespace moerun::cpu {

// The experts of a step's tokens.
struct Routing {
  MoePath path = MoePath::none;  // None for a dense block.
  std::vector<int> experts;      // [tokens, top_k]
  std::vector<float> weights;    // [tokens, top_k]
};

// A dense feed-forward, or routed experts.
class FeedForwardBlock {
 public:
  FeedForwardBlock(const Layer& layer, Arena& arena, ThreadPool& pool);
  static ScratchSizes scratch_sizes(const Layer& layer, const Capacity& capacity);

  Routing run(const Machine& machine, const Residual& residual, Scratch& scratch) const;

 private:
  struct Router {
    PackedLinear linear;
    RouterRule rule;
    int top_k;
  };

  Routing route(const Machine& machine, int tokens, Scratch& scratch) const;

  // Gate, up and the activation, into scratch.inner. `tokens` is StripProduct's `rows`.
  void widen(const Machine& machine, std::span<const Batch> batches, std::span<const int> tokens,
             Scratch& scratch) const;

  // Down, the weighted sum and the residual in one job: a thread takes its rows of every expert.
  void narrow_fused(const Machine& machine, const Routing& routing, const Residual& residual,
                    const Inputs& inner) const;

  Norm norm_;
  PackedLinear gate_;
  PackedLinear up_;
  PackedLinear down_;
  Activation activation_;
  std::optional<Router> router_;
};

}  // namespace moerun::cpu
