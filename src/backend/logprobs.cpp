#include "backend/logprobs.h"

#include <algorithm>
#include <cmath>

namespace moerun {
namespace {

bool is_likelier(const Candidate& left, const Candidate& right) {
  return left.logprob != right.logprob ? left.logprob > right.logprob : left.token < right.token;
}

// The `count` largest logits in order, in the place of their log-probabilities. There is one at
// least. The heap has the least likely of them on top.
std::vector<Candidate> largest_logits(std::span<const float> logits, int count) {
  std::vector<Candidate> heap;
  for (TokenId token = 0; token < std::ssize(logits); ++token) {
    if (std::ssize(heap) == count) {
      if (logits[token] <= heap.front().logprob) {
        continue;
      }
      std::ranges::pop_heap(heap, is_likelier);
      heap.pop_back();
    }
    heap.push_back({token, logits[token]});
    std::ranges::push_heap(heap, is_likelier);
  }
  std::ranges::sort_heap(heap, is_likelier);
  return heap;
}

}  // namespace

std::optional<Logprobs> logprobs_of(std::span<const float> logits, TokenId chosen, int top) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    return std::nullopt;
  }
  Logprobs result{.top = largest_logits(logits, std::max(top, 1))};
  const float largest = result.top.front().logprob;
  double mass = 0;
  for (const float logit : logits) {
    mass += std::exp(logit - largest);
  }
  const double log_total = largest + std::log(mass);
  result.chosen = static_cast<float>(logits[chosen] - log_total);
  result.top.resize(std::min<std::size_t>(top, logits.size()));
  for (Candidate& candidate : result.top) {
    candidate.logprob = static_cast<float>(candidate.logprob - log_total);
  }
  return result;
}

}  // namespace moerun
