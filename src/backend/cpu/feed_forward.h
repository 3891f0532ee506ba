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
      : gate(source.has_gate() ? std::make_optional<PackedLinear>(source.gate, arena, pool,
                                                                  source.up.weight.get())
                               : std::nullopt),
        up(gate ? PackedLinear(source.up, *gate->weight, arena, pool)
                : PackedLinear(source.up, arena, pool)),
        down(source.down, arena, pool),
        activation(source.activation) {}

  void add_as_reader(Inputs& inputs) const {
    inputs.add_reader(up);
    inputs.add_reader(gate ? *gate : up);
  }

  std::optional<PackedLinear> gate;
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
  // Fills scratch.normalized for the router, for what runs after it, or for both.
  void normalize_for(const Pass& pass, const Norm& norm, bool router, bool others) const;

  // Fills scratch.latent with what latent experts read. Returns where they add their results.
  [[nodiscard]] Residual enter_latent(const Pass& pass) const;

  // Adds what the routed experts and the shared one give to the residual stream.
  void run_experts(const Pass& pass, Routing& routing, std::span<const float> shared_weights) const;

  // Also fills `shared_weights`, one for each token, if the shared expert has a gate.
  Routing route(const Machine& machine, const Residual& residual, Scratch& scratch,
                std::span<float> shared_weights) const;

  Norm norm_;
  PackedMlp mlp_;
  RoutedExperts rule_;                // Without its matrices.
  std::vector<PackedLinear> router_;  // And then the shared expert's gate. Empty if dense.
  std::optional<PackedMlp> shared_;
  std::vector<PackedLinear> latent_;  // In and out, or nothing.
};

}  // namespace moerun::cpu
