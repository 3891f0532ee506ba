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
  const Inputs& source;
  Inputs& inner;

  [[nodiscard]] std::int64_t pieces(const PackedLinear& linear) const {
    return std::ssize(inputs.batches) * panel_count(linear);
  }

  // One piece of gate, up and the activation.
  void widen(const Kernels& kernels, std::int64_t piece) const {
    const Batch& batch = inputs.batches[piece / panel_count(mlp.up)];
    const int panel = static_cast<int>(piece % panel_count(mlp.up));
    const auto scaled = [&](PanelResults& product) {
      if (!inputs.factors.empty()) {
        product.scale_inputs(&inputs.factors[batch.first]);
      }
      return product.padded();
    };
    PanelResults first(kernels, mlp.gate ? *mlp.gate : mlp.up, panel, batch, source, inputs.tokens);
    if (mlp.gate) {
      PanelResults up(kernels, mlp.up, panel, batch, source, inputs.tokens);
      kernels.activate(mlp.activation, scaled(first), scaled(up).data());
    } else {
      kernels.activate(mlp.activation, scaled(first), nullptr);
    }
    for (int index = 0; index < batch.count; ++index) {
      inner.store(kernels, batch.first + index, panel * kPanelRows, first.of(index));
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
void widen(const Machine& machine, std::span<const MlpWork> stacks) {
  std::int64_t pieces = 0;
  for (const MlpWork& stack : stacks) {
    stack.inner.prepare_for({&stack.mlp.down});
    pieces += stack.pieces(stack.mlp.up);
  }
  machine.pool.parallel_for(pieces, [&](std::int64_t piece, int) {
    const MlpWork* stack = stacks.data();
    for (; piece >= stack->pieces(stack->mlp.up); ++stack) {
      piece -= stack->pieces(stack->mlp.up);
    }
    stack->widen(machine.kernels, piece);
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
void move_weights_to_inputs(const RoutedExperts& block, Routing& routing, ExpertInputs& inputs) {
  inputs.factors.resize(routing.weights.size());
  for (std::size_t choice = 0; choice < routing.weights.size(); ++choice) {
    inputs.factors[inputs.places[choice]] =
        std::exchange(routing.weights[choice], result_scale(block, routing.experts[choice]));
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
  rule_.latent.reset();
  if (source.latent) {
    latent_.emplace_back(source.latent->in, arena, pool);
    latent_.emplace_back(source.latent->out, arena, pool);
  }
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
  const int results = mlp.down.weight->rows();
  const int latent = source.latent ? round_up(results, kBlockColumns) : 0;
  // The logits of the router and the shared expert's gate; and later the experts' outputs, and any
  // latent sum.
  const int floats = std::max(source.count() + 1, source.top_k * results + latent);
  return {{tokens * source.top_k * mlp.width(), tokens * floats,
           source.shared ? tokens * source.shared->mlp.width() : 0, tokens * latent}};
}

void FeedForwardBlock::run(const Pass& pass) {
  const Machine& machine = pass.machine;
  const Residual& residual = pass.residual;
  Scratch& scratch = pass.scratch;
  const std::optional<Norm>& router_norm = rule_.router_norm;
  normalize_for(pass, router_norm ? *router_norm : norm_, true, !router_norm);
  if (router_.empty()) {
    const ExpertInputs every_token{dense_batches(machine, residual.rows)};
    widen(machine, std::array{MlpWork{mlp_, every_token, scratch.normalized, scratch.inner}});
    project(machine, {{mlp_.down, residual.destination()}}, scratch.inner, every_token.batches);
    return;
  }
  std::vector<float> shared_weights(residual.rows, 1);
  Routing routing = route(machine, residual, scratch, shared_weights);
  if (router_norm) {
    normalize_for(pass, norm_, false, true);
  }
  run_experts(pass, routing, shared_weights);
  pass.record_routing(routing.path, routing.experts);
}

void FeedForwardBlock::normalize_for(const Pass& pass, const Norm& norm, bool router,
                                     bool others) const {
  Inputs& normalized = pass.scratch.normalized;
  normalized.prepare_for({});
  for (std::size_t index = 0; router && index < router_.size(); ++index) {
    normalized.add_reader(router_[index]);
  }
  if (others && latent_.empty()) {
    mlp_.add_as_reader(normalized);
  } else if (others) {
    normalized.add_reader(latent_.front());
  }
  if (others && shared_) {
    shared_->add_as_reader(normalized);
  }
  pass.residual.normalize_into(pass.machine, norm, normalized);
}

Residual FeedForwardBlock::enter_latent(const Pass& pass) const {
  Scratch& scratch = pass.scratch;
  const int rows = pass.residual.rows;
  const int width = mlp_.down.weight->rows();
  float* const values = scratch.floats + std::int64_t{rows} * rule_.top_k * width;
  const Residual latent{values, rows, width, 1, values};
  project(pass.machine, {{latent_.front(), {values, width}}}, scratch.normalized,
          dense_batches(pass.machine, rows));
  scratch.latent.prepare_for({});
  mlp_.add_as_reader(scratch.latent);
  latent.normalize_into(pass.machine, {}, scratch.latent);
  std::fill(values, latent.row(rows), 0.0F);
  return latent;
}

void FeedForwardBlock::run_experts(const Pass& pass, Routing& routing,
                                   std::span<const float> shared_weights) const {
  const Machine& machine = pass.machine;
  const Residual& residual = pass.residual;
  Scratch& scratch = pass.scratch;
  ExpertInputs inputs = list_inputs(routing, rule_.top_k);
  if (rule_.rule == RouterRule::sigmoid_on_input) {
    move_weights_to_inputs(rule_, routing, inputs);
  }
  const bool is_latent = !latent_.empty();
  const Residual sums = is_latent ? enter_latent(pass) : residual;
  const ExpertInputs every_token{dense_batches(machine, residual.rows)};
  std::vector<MlpWork> stacks{
      {mlp_, inputs, is_latent ? scratch.latent : scratch.normalized, scratch.inner}};
  if (shared_) {
    stacks.push_back({*shared_, every_token, scratch.normalized, scratch.shared_inner});
  }
  widen(machine, stacks);

  const bool fused = routing.path == MoePath::fused;
  if (!fused) {
    project(machine, {{mlp_.down, {scratch.floats, sums.hidden_size}}}, scratch.inner,
            inputs.batches);
    add_outputs(machine, routing, inputs.places, scratch.floats, sums);
  }
  // Down, the weighted sum and the residual in one job: a thread takes its rows of every expert.
  const auto narrow = [&](const Residual& to, bool routed, bool shared) {
    const int panels = routed || shared ? ceil_div(to.hidden_size, kPanelRows) : 0;
    machine.for_ranges(panels, [&](std::int64_t first, std::int64_t last) {
      if (routed) {
        stacks.front().narrow(machine.kernels, first, last, routing.weights, to);
      }
      if (shared) {
        stacks.back().narrow(machine.kernels, first, last, shared_weights, to);
      }
    });
  };
  if (is_latent) {
    narrow(sums, fused, false);
    sums.project_normalized(machine, {}, scratch.latent, {&latent_.back(), 1},
                            residual.destination());
  }
  narrow(residual, fused && !is_latent, shared_.has_value());
}

Routing FeedForwardBlock::route(const Machine& machine, const Residual& residual, Scratch& scratch,
                                std::span<float> shared_weights) const {
  const int tokens = residual.rows;
  const int count = router_.front().weight->rows();
  const std::size_t top_k = rule_.top_k;
  project(machine, side_by_side(router_, {scratch.floats, count + 1}), scratch.normalized,
          dense_batches(machine, tokens));
  Routing routing{choose_moe_path(machine.policy, mlp_.up.weight->rows(), tokens).path,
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
