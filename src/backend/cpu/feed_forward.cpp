#include "backend/cpu/feed_forward.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moerun::cpu {
namespace {

const GatedMlp& mlp_of(const Layer& layer) {
  const auto* const routed = std::get_if<RoutedExperts>(&layer.feed_forward);
  return routed != nullptr ? routed->experts : std::get<GatedMlp>(layer.feed_forward);
}

// Fills `experts` with those of the largest logits, best first. NaNs still give distinct ones.
void choose_experts(std::span<const float> logits, std::span<int> experts) {
  std::size_t filled = 0;
  for (int expert = 0; expert < std::ssize(logits); ++expert) {
    std::size_t place = filled;
    for (; place > 0 && logits[expert] > logits[experts[place - 1]]; --place) {
      if (place < experts.size()) {
        experts[place] = experts[place - 1];
      }
    }
    if (place < experts.size()) {
      experts[place] = expert;
      filled = std::min(filled + 1, experts.size());
    }
  }
}

void weigh_experts(RouterRule rule, std::span<const float> logits, std::span<const int> experts,
                   std::span<float> weights) {
  const auto odds = [largest = logits[experts[0]]](float logit) {
    return std::exp(logit - largest);
  };
  std::ranges::transform(experts, weights.begin(),
                         [&](int expert) { return odds(logits[expert]); });
  const float total =
      rule == RouterRule::softmax_of_all
          ? std::transform_reduce(logits.begin(), logits.end(), 0.0F, std::plus(), odds)
          : std::reduce(weights.begin(), weights.end());
  for (float& weight : weights) {
    weight /= total;
  }
}

// A step's routed rows as a list of inputs. A choice is an index into Routing's arrays.
struct ExpertInputs {
  std::vector<Batch> batches;
  std::vector<int> tokens;  // For each place.
  std::vector<int> places;  // For each choice.
};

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

FeedForwardBlock::FeedForwardBlock(const Layer& layer, Arena& arena, ThreadPool& pool)
    : norm_(layer.feed_forward_norm),
      gate_(mlp_of(layer).gate, arena, pool),
      up_(mlp_of(layer).up, arena, pool),
      down_(mlp_of(layer).down, arena, pool),
      activation_(mlp_of(layer).activation) {
  if (const auto* const routed = std::get_if<RoutedExperts>(&layer.feed_forward)) {
    router_ = Router{{routed->router, arena, pool}, routed->rule, routed->top_k};
  }
}

ScratchSizes FeedForwardBlock::scratch_sizes(const Layer& layer, const Capacity& capacity) {
  const std::int64_t tokens = capacity.step_tokens;
  const GatedMlp& mlp = mlp_of(layer);
  if (const auto* const routed = std::get_if<RoutedExperts>(&layer.feed_forward)) {
    // The router's logits, and later the experts' outputs.
    const int floats = std::max(routed->count(), routed->top_k * mlp.down.weight->rows());
    return {tokens * routed->top_k * mlp.width(), tokens * floats};
  }
  return {tokens * mlp.width(), 0};
}

Routing FeedForwardBlock::run(const Machine& machine, const Residual& residual,
                              Scratch& scratch) const {
  scratch.normalized.prepare_for({&gate_, &up_, router_ ? &router_->linear : &gate_});
  residual.normalize_into(machine, norm_, scratch.normalized);
  if (!router_) {
    const std::vector<Batch> batches = dense_batches(machine, residual.rows);
    widen(machine, batches, {}, scratch);
    project(machine, {{down_, residual.destination()}}, scratch.inner, batches);
    return {};
  }
  Routing routing = route(machine, residual.rows, scratch);
  const ExpertInputs inputs = list_inputs(routing, router_->top_k);
  widen(machine, inputs.batches, inputs.tokens, scratch);
  if (routing.path == MoePath::fused) {
    narrow_fused(machine, routing, residual, scratch.inner);
  } else {
    project(machine, {{down_, {scratch.floats, residual.hidden_size}}}, scratch.inner,
            inputs.batches);
    add_outputs(machine, routing, inputs.places, scratch.floats, residual);
  }
  return routing;
}

Routing FeedForwardBlock::route(const Machine& machine, int tokens, Scratch& scratch) const {
  const std::size_t count = router_->linear.weight->rows();
  const std::size_t top_k = router_->top_k;
  project(machine, {{router_->linear, {scratch.floats, router_->linear.weight->rows()}}},
          scratch.normalized, dense_batches(machine, tokens));
  Routing routing{choose_moe_path(machine.policy, gate_.weight->rows(), tokens).path,
                  std::vector<int>(tokens * top_k), std::vector<float>(tokens * top_k)};
  machine.for_ranges(tokens, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t token = first; token < last; ++token) {
      const std::span logits(scratch.floats + token * count, count);
      const std::span experts(&routing.experts[token * top_k], top_k);
      choose_experts(logits, experts);
      weigh_experts(router_->rule, logits, experts, {&routing.weights[token * top_k], top_k});
    }
  });
  return routing;
}

void FeedForwardBlock::widen(const Machine& machine, std::span<const Batch> batches,
                             std::span<const int> tokens, Scratch& scratch) const {
  scratch.inner.prepare_for({&down_});
  const int strips = strip_count(gate_);
  machine.for_ranges(std::ssize(batches) * strips, [&](std::int64_t first, std::int64_t last) {
    for (std::int64_t piece = first; piece < last; ++piece) {
      const Batch& batch = batches[piece / strips];
      const int strip = static_cast<int>(piece % strips);
      StripProduct gate(machine.kernels, gate_, strip, batch, scratch.normalized, tokens);
      StripProduct up(machine.kernels, up_, strip, batch, scratch.normalized, tokens);
      machine.kernels.activate(activation_, gate.padded(), up.padded().data());
      for (int index = 0; index < batch.count; ++index) {
        scratch.inner.store(machine.kernels, batch.first + index, strip * kStripRows,
                            gate.of(index));
      }
    }
  });
}

void FeedForwardBlock::narrow_fused(const Machine& machine, const Routing& routing,
                                    const Residual& residual, const Inputs& inner) const {
  machine.for_ranges(strip_count(down_), [&](std::int64_t first, std::int64_t last) {
    for (int choice = 0; choice < std::ssize(routing.experts); ++choice) {
      const Destination destination = residual.destination(routing.weights[choice]);
      for (int strip = static_cast<int>(first); strip < last; ++strip) {
        const Batch batch{routing.experts[choice], choice, 1};
        const StripProduct product(machine.kernels, down_, strip, batch, inner);
        destination.write(choice / router_->top_k, strip, product.of(0));
      }
    }
  });
}

}  // namespace moerun::cpu
