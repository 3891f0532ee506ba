#include "backend/cpu/routing.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace moerun::cpu {
namespace {

// The indices of the largest scores, largest first. The lower index wins a tie.
void choose_largest(std::span<const float> scores, std::span<int> chosen) {
  std::size_t filled = 0;
  for (int expert = 0; expert < std::ssize(scores); ++expert) {
    std::size_t place = filled;
    for (; place > 0 && scores[expert] > scores[chosen[place - 1]]; --place) {
      if (place < chosen.size()) {
        chosen[place] = chosen[place - 1];
      }
    }
    if (place < chosen.size()) {
      chosen[place] = expert;
      filled = std::min(filled + 1, chosen.size());
    }
  }
}

void choose(const RoutedExperts& block, std::span<const float> logits, std::span<int> experts) {
  if (block.rule != RouterRule::sigmoid_of_chosen || block.selection_bias.empty()) {
    choose_largest(logits, experts);
    return;
  }
  std::vector<float> scores = block.selection_bias;
  for (std::size_t expert = 0; expert < scores.size(); ++expert) {
    scores[expert] += logistic(logits[expert]);
  }
  choose_largest(scores, experts);
}

// The softmax share of the last of `chosen` among its close rivals.
float sparsemixer_weight(std::span<const float> logits, std::span<const int> chosen, float jitter) {
  const float best = logits[chosen.back()];
  float sum = 1;
  for (int expert = 0; expert < std::ssize(logits); ++expert) {
    const float rival = logits[expert];
    if (best - rival <= 2 * jitter * std::max(std::abs(rival), best) &&
        std::ranges::find(chosen, expert) == chosen.end()) {
      sum += std::exp(rival - best);
    }
  }
  return 1 / sum;
}

}  // namespace

void route_token(const RoutedExperts& block, std::span<const float> logits, std::span<int> experts,
                 std::span<float> weights) {
  choose(block, logits, experts);
  const float peak = logits[experts.front()];
  float chosen_sum = 0;
  for (std::size_t rank = 0; rank < experts.size(); ++rank) {
    const float logit = logits[experts[rank]];
    if (block.rule == RouterRule::sparsemixer) {
      weights[rank] = sparsemixer_weight(logits, experts.first(rank + 1), block.jitter);
    } else if (block.rule == RouterRule::sigmoid_of_chosen ||
               block.rule == RouterRule::sigmoid_on_input) {
      weights[rank] = logistic(logit);
    } else {
      weights[rank] = std::exp(logit - peak);
    }
    chosen_sum += weights[rank];
  }
  float divisor = 0;
  switch (block.rule) {
    case RouterRule::softmax_of_chosen:
      divisor = chosen_sum;
      break;
    case RouterRule::softmax_of_all:
      for (const float logit : logits) {
        divisor += std::exp(logit - peak);
      }
      break;
    case RouterRule::sigmoid_of_chosen:
      divisor = chosen_sum + block.sum_epsilon;
      break;
    case RouterRule::sparsemixer:
      divisor = 1;
      break;
    case RouterRule::sigmoid_on_input:
      return;
  }
  for (std::size_t rank = 0; rank < experts.size(); ++rank) {
    weights[rank] = weights[rank] / divisor * result_scale(block, experts[rank]);
  }
}

}  // namespace moerun::cpu
