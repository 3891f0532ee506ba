#include "backend/cpu/feed_forward.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backend/cpu/routing.h"

namespace moerun::cpu {
namespace {

// The rows that go through a stack of experts, as a list of inputs. A choice is an index into
// Routing's arrays. Without `tokens`, a place is a token.
struct ExpertInputs {
  std::vector<Batch> batches;
  std::vector<int> tokens{};     // For each place.
  std::vector<int> places{};     // For each choice.
  std::vector<float> factors{};  // On the input, for each place; or empty.
};

// A stack of experts at work in a step. A piece is a panel of a matrix times a batch.
struct MlpWork {
  const PackedMlp& mlp;
  const ExpertInputs& inputs;
  Inputs& inner;

  [[nodiscard]] std::int64_t pieces(const PackedLinear& linear) const {
    return std::ssize(inputs.batches) * panel_count(linear);
  }

  // One piece of gate, up and the activation.
  void widen(const Kernels& kernels, std::int64_t piece, const Inputs& normalized) const {
    const Batch& batch = inputs.batches[piece / panel_count(mlp.gate)];
    const int panel = static_cast<int>(piece % panel_count(mlp.gate));
    PanelResults gate(kernels, mlp.gate, panel, batch, normalized, inputs.tokens);
    PanelResults up(kernels, mlp.up, panel, batch, normalized, inputs.tokens);
    if (!inputs.factors.empty()) {
      gate.scale_inputs(&inputs.factors[batch.first]);
      up.scale_inputs(&inputs.factors[batch.first]);
    }
    kernels.activate(mlp.activation, gate.padded(), up.padded().data());
    for (int index = 0; index < batch.count; ++index) {
      inner.store(kernels, batch.first + index, panel * kPanelRows, gate.of(index));
    }
  }

  // Adds some panels of down, with a weight for each place, to the residual stream.
  void narrow(const Kernels& kernels, std::int64_t first_panel, std::int64_t last_panel,
              std::span<const float> weights, const Residual& residual) const {
    for (const Batch& batch : inputs.batches) {
      for (int panel = static_cast<int>(first_panel); panel < last_panel; ++panel) {
        const PanelResults product(kernels, mlp.down, panel, batch, inner);
        for (int place = batch.first; place < batch.first + batch.count; ++place) {
          residual.destination(weights[place])
              .write(inputs.tokens.empty() ? place : inputs.tokens[place], panel,
                     product.of(place - batch.first));
        }
      }
    }
  }
};

// Fills the inner values of all the stacks in one job.
void widen(const Machine& machine, std::span<const MlpWork> stacks, const Inputs& normalized) {
  std::int64_t pieces = 0;
  for (const MlpWork& stack : stacks) {
    stack.inner.prepare_for({&stack.mlp.down});
    pieces += stack.pieces(stack.mlp.gate);
  }
  machine.pool.parallel_for(pieces, [&](std::int64_t piece, int) {
    const MlpWork* stack = stacks.data();
    for (; piece >= stack->pieces(stack->mlp.gate); ++stack) {
      piece -= stack->pieces(stack->mlp.gate);
    }
    stack->widen(machine.kernels, piece, normalized);
  });
}

// The grouped path sorts the choices by expert. The others keep their order, one to a batch.
ExpertInputs list_inputs(const Routing& routing, int top_k) {
  const int count = static_cast<int>(routing.experts.size());
  const bool grouped = routing.path == MoePath::grouped;
  std::vector<int> choices(count);
  std::iota(choices.begin(), choices.end(), 0);
  if (grouped) {
    std::ranges::stable_sort(choices, {}, [&](int choice) { return routing.experts[choice]; });
  }
  ExpertInputs inputs{{}, std::vector<int>(count), std::vector<int>(count)};
  for (int first = 0, place = 0; place < count; ++place) {
    const int expert = routing.experts[choices[place]];
    inputs.tokens[place] = choices[place] / top_k;
    inputs.places[choices[place]] = place;
    if (place + 1 == count || routing.experts[choices[place + 1]] != expert) {
      append_batches({expert, first, place + 1 - first}, grouped ? kBatchInputs : 1,
                     inputs.batches);
      first = place + 1;
    }
  }
  return inputs;
}

// For sigmoid_on_input, where the router's weights belong on the inputs.
void move_weights_to_inputs(Routing& routing, float output_weight, ExpertInputs& inputs) {
  inputs.factors.resize(routing.weights.size());
  for (std::size_t choice = 0; choice < routing.weights.size(); ++choice) {
    inputs.factors[inputs.places[choice]] = std::exchange(routing.weights[choice], output_weight);
  }
}

// Adds the experts' outputs, a row for each place, to their tokens.
void add_outputs(const Machine& machine, const Routing& routing, std::span<const int> places,
                 const float* outputs, const Residual& residual) {
  const std::int64_t top_k = std::ssize(places) / residual.rows;
  const std::size_t width = residual.hidden_size;
  machine.for_ranges(residual.rows, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t choice = first * top_k; choice < last * top_k; ++choice) {
      residual.destination(routing.weights[choice])
          .write(choice / top_k, 0, {outputs + places[choice] * width, width});
    }
  });
}

}  // namespace

FeedForwardBlock::FeedForwardBlock(Norm norm, const GatedMlp& source, Arena& arena,
                                   ThreadPool& pool)
    : norm_(std::move(norm)), mlp_(source, arena, pool) {}

FeedForwardBlock::FeedForwardBlock(Norm norm, const RoutedExperts& source, Arena& arena,
                                   ThreadPool& pool)
    : FeedForwardBlock(std::move(norm), source.experts, arena, pool) {
  rule_ = source;
  rule_.router = {};
  rule_.experts = {};
  rule_.shared.reset();
  router_.emplace_back(source.router, arena, pool);
  if (const std::optional<SharedExpert>& shared = source.shared) {
    shared_.emplace(shared->mlp, arena, pool);
    if (shared->gate) {
      router_.emplace_back(*shared->gate, arena, pool);
    }
  }
}

OperationNeed FeedForwardBlock::need(const GatedMlp& source, const Capacity& capacity) {
  return {{std::int64_t{capacity.step_tokens} * source.width(), 0}};
}

OperationNeed FeedForwardBlock::need(const RoutedExperts& source, const Capacity& capacity) {
  const std::int64_t tokens = capacity.step_tokens;
  const GatedMlp& mlp = source.experts;
  // The logits of the router and the shared expert's gate, and later the experts' outputs.
  const int floats = std::max(source.count() + 1, source.top_k * mlp.down.weight->rows());
  return {{tokens * source.top_k * mlp.width(), tokens * floats,
           source.shared ? tokens * source.shared->mlp.width() : 0}};
}

void FeedForwardBlock::run(const Pass& pass) {
  const Machine& machine = pass.machine;
  const Residual& residual = pass.residual;
  Scratch& scratch = pass.scratch;
  scratch.normalized.prepare_for({&mlp_.gate, &mlp_.up});
  if (shared_) {
    scratch.normalized.add_reader(shared_->gate);
    scratch.normalized.add_reader(shared_->up);
  }
  for (const PackedLinear& linear : router_) {
    scratch.normalized.add_reader(linear);
  }
  residual.normalize_into(machine, norm_, scratch.normalized);
  const ExpertInputs every_token{dense_batches(machine, residual.rows)};
  if (router_.empty()) {
    widen(machine, std::array{MlpWork{mlp_, every_token, scratch.inner}}, scratch.normalized);
    project(machine, {{mlp_.down, residual.destination()}}, scratch.inner, every_token.batches);
    return;
  }

  std::vector<float> shared_weights(residual.rows, 1);
  Routing routing = route(machine, residual, scratch, shared_weights);
  ExpertInputs inputs = list_inputs(routing, rule_.top_k);
  if (rule_.rule == RouterRule::sigmoid_on_input) {
    move_weights_to_inputs(routing, rule_.weight_scale, inputs);
  }
  std::vector<MlpWork> stacks{{mlp_, inputs, scratch.inner}};
  if (shared_) {
    stacks.push_back({*shared_, every_token, scratch.shared_inner});
  }
  widen(machine, stacks, scratch.normalized);

  const bool fused = routing.path == MoePath::fused;
  if (!fused) {
    project(machine, {{mlp_.down, {scratch.floats, residual.hidden_size}}}, scratch.inner,
            inputs.batches);
    add_outputs(machine, routing, inputs.places, scratch.floats, residual);
  }
  if (fused || shared_) {
    // Down, the weighted sum and the residual in one job: a thread takes its rows of every expert.
    machine.for_ranges(panel_count(mlp_.down), [&](std::int64_t first, std::int64_t last) {
      if (fused) {
        stacks.front().narrow(machine.kernels, first, last, routing.weights, residual);
      }
      if (shared_) {
        stacks.back().narrow(machine.kernels, first, last, shared_weights, residual);
      }
    });
  }
  pass.record_routing(routing.path, routing.experts);
}

Routing FeedForwardBlock::route(const Machine& machine, const Residual& residual, Scratch& scratch,
                                std::span<float> shared_weights) const {
  const int tokens = residual.rows;
  const int count = router_.front().weight->rows();
  const std::size_t top_k = rule_.top_k;
  project(machine, side_by_side(router_, {scratch.floats, count + 1}), scratch.normalized,
          dense_batches(machine, tokens));
  Routing routing{choose_moe_path(machine.policy, mlp_.gate.weight->rows(), tokens).path,
                  std::vector<int>(tokens * top_k), std::vector<float>(tokens * top_k)};
  machine.for_ranges(tokens, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t token = first; token < last; ++token) {
      const float* const logits = scratch.floats + token * (count + 1);
      route_token(rule_, std::span(logits, count), {&routing.experts[token * top_k], top_k},
                  {&routing.weights[token * top_k], top_k});
      if (router_.size() > 1) {
        shared_weights[token] = logistic(logits[count]);
      }
    }
  });
  return routing;
}

template <>
std::unique_ptr<PackedOperation> pack(const Norm& norm, const GatedMlp& source,
                                      const Loading& loading) {
  return std::make_unique<FeedForwardBlock>(norm, source, loading.arena, loading.pool);
}

template <>
OperationNeed need_of(const GatedMlp& source, const Capacity& capacity) {
  return FeedForwardBlock::need(source, capacity);
}

template <>
std::unique_ptr<PackedOperation> pack(const Norm& norm, const RoutedExperts& source,
                                      const Loading& loading) {
  return std::make_unique<FeedForwardBlock>(norm, source, loading.arena, loading.pool);
}

template <>
OperationNeed need_of(const RoutedExperts& source, const Capacity& capacity) {
  return FeedForwardBlock::need(source, capacity);
}

}  // namespace moerun::cpu
