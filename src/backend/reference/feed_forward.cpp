// Dense feed-forwards and routed experts.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/reference/operation.h"

namespace moerun::reference {
namespace {

Vectors run_mlp(ThreadPool& pool, const GatedMlp& mlp, const Vectors& x, int expert = 0) {
  const auto [sharpness, limit, up_offset, curve] = mlp.activation;
  const Vectors up = project(pool, mlp.up, x, expert);
  Vectors inner = mlp.has_gate() ? project(pool, mlp.gate, x, expert) : up;
  for (std::size_t token = 0; token < x.size(); ++token) {
    for (int i = 0; i < mlp.width(); ++i) {
      const float factor = mlp.has_gate() ? std::clamp(up[token][i], -limit, limit) + up_offset : 1;
      inner[token][i] = curve_at(curve, std::min(inner[token][i], limit), sharpness) * factor;
    }
  }
  return project(pool, mlp.down, inner, expert);
}

Vectors run_shared(ThreadPool& pool, const SharedExpert& shared, const Vectors& x,
                   const Vectors& router_input) {
  Vectors y = run_mlp(pool, shared.mlp, x);
  if (shared.gate) {
    const Vectors gates = project(pool, *shared.gate, router_input);
    for (std::size_t token = 0; token < x.size(); ++token) {
      scale(y[token], sigmoid(gates[token][0]));
    }
  }
  return y;
}

// All experts, the best first. A NaN counts as the worst, and the lower index wins a tie.
std::vector<int> ranking(const RoutedExperts& block, std::vector<float> scores) {
  for (std::size_t expert = 0; expert < scores.size(); ++expert) {
    if (block.rule == RouterRule::sigmoid_of_chosen && !block.selection_bias.empty()) {
      scores[expert] = sigmoid(scores[expert]) + block.selection_bias[expert];
    }
    scores[expert] = std::isnan(scores[expert]) ? -INFINITY : scores[expert];
  }
  std::vector<int> experts(scores.size());
  std::iota(experts.begin(), experts.end(), 0);
  std::ranges::stable_sort(experts, std::greater(), [&](int expert) { return scores[expert]; });
  return experts;
}

// The weight of the expert of that rank, as RouterRule defines it, without weight_scale.
float weight_of(const RoutedExperts& block, std::span<const float> logits,
                std::span<const int> ranked, int rank) {
  const float own = logits[ranked[rank]];
  const auto sum_over = [&](std::span<const int> experts, const auto& term) {
    return std::accumulate(experts.begin(), experts.end(), 0.0F,
                           [&](float sum, int expert) { return sum + term(logits[expert]); });
  };
  const auto power = [&](float logit) { return std::exp(logit - logits[ranked.front()]); };
  switch (block.rule) {
    case RouterRule::softmax_of_chosen:
      return power(own) / sum_over(ranked.first(block.top_k), power);
    case RouterRule::softmax_of_all:
      return power(own) / sum_over(ranked, power);
    case RouterRule::sigmoid_of_chosen:
      return sigmoid(own) / (sum_over(ranked.first(block.top_k), sigmoid) + block.sum_epsilon);
    case RouterRule::sparsemixer:
      return 1 / sum_over(ranked.subspan(rank), [&](float rival) {
               const bool is_far = own - rival > 2 * block.jitter * std::max(std::abs(rival), own);
               return is_far ? 0 : std::exp(rival - own);
             });
    case RouterRule::sigmoid_on_input:
      break;
  }
  return sigmoid(own);
}

}  // namespace

template <>
Vectors run(const GatedMlp& block, const Pass& pass, const Vectors& x) {
  return run_mlp(pass.pool, block, x);
}

template <>
Vectors run(const RoutedExperts& block, const Pass& pass, const Vectors& x) {
  const Vectors router_input = block.router_norm ? normalized(*block.router_norm, pass.stream) : x;
  std::vector<int> chosen;  // [tokens, top_k], as are the weights.
  std::vector<float> weights;
  for (const std::vector<float>& logits : project(pass.pool, block.router, router_input)) {
    const std::vector<int> ranked = ranking(block, logits);
    for (int rank = 0; rank < block.top_k; ++rank) {
      chosen.push_back(ranked[rank]);
      weights.push_back(weight_of(block, logits, ranked, rank));
    }
  }
  pass.record_routing(chosen);

  const bool on_input = block.rule == RouterRule::sigmoid_on_input;
  const Vectors input = block.latent ? project(pass.pool, block.latent->in, x) : x;
  Vectors y(x.size(), std::vector<float>(block.experts.down.weight->rows()));
  for (int expert = 0; expert < block.count(); ++expert) {
    std::vector<std::size_t> choices;
    Vectors inputs;
    for (std::size_t choice = 0; choice < chosen.size(); ++choice) {
      if (chosen[choice] == expert) {
        choices.push_back(choice);
        inputs.push_back(input[choice / block.top_k]);
        scale(inputs.back(), on_input ? weights[choice] : 1);
      }
    }
    if (inputs.empty()) {
      continue;
    }
    const Vectors outputs = run_mlp(pass.pool, block.experts, inputs, expert);
    const float own_scale = block.expert_scales.empty() ? 1 : block.expert_scales[expert];
    for (std::size_t i = 0; i < choices.size(); ++i) {
      const float weight = block.weight_scale * own_scale * (on_input ? 1 : weights[choices[i]]);
      add_scaled(y[choices[i] / block.top_k], weight, outputs[i]);
    }
  }
  if (block.latent) {
    y = project(pass.pool, block.latent->out, y);
  }
  if (block.shared) {
    add_rows(y, 1, run_shared(pass.pool, *block.shared, x, router_input));
  }
  return y;
}

}  // namespace moerun::reference
