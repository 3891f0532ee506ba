#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/cpu/operation.h"

namespace moerun::cpu {

// The experts of a step's tokens.
struct Routing {
  MoePath path = MoePath::none;
  std::vector<int> experts;    // [tokens, top_k]
  std::vector<float> weights;  // [tokens, top_k]
};

struct PackedMlp {
  PackedMlp(const GatedMlp& source, Arena& arena, ThreadPool& pool)
      : gate(source.gate, arena, pool, source.up.weight.get()),
        up(source.up, *gate.weight, arena, pool),
        down(source.down, arena, pool),
        activation(source.activation) {}

  PackedLinear gate;
  PackedLinear up;
  PackedLinear down;
  Activation activation;
};

// A dense feed-forward, or routed experts and their shared one.
class FeedForwardBlock final : public PackedOperation {
 public:
  FeedForwardBlock(Norm norm, const GatedMlp& source, Arena& arena, ThreadPool& pool);
  FeedForwardBlock(Norm norm, const RoutedExperts& source, Arena& arena, ThreadPool& pool);
  static OperationNeed need(const GatedMlp& source, const Capacity& capacity);
  static OperationNeed need(const RoutedExperts& source, const Capacity& capacity);

  void run(const Pass& pass) override;

 private:
  // Also fills `shared_weights`, one for each token, if the shared expert has a gate.
  Routing route(const Machine& machine, const Residual& residual, Scratch& scratch,
                std::span<float> shared_weights) const;

  Norm norm_;
  PackedMlp mlp_;
  RoutedExperts rule_;                // Without its matrices.
  std::vector<PackedLinear> router_;  // And then the shared expert's gate. Empty if dense.
  std::optional<PackedMlp> shared_;
};

}  // namespace moerun::cpu
