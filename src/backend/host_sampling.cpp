#include "backend/host_sampling.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <limits>

namespace moerun {
namespace {

// random_unit stays 2^-24 below one, so gumbel_noise stays below 24 ln 2.
constexpr float kMoreThanAnyNoise = 16.7F;

// Turns a logit into the logarithm of its probability over the largest one's.
struct Tempering {
  float largest;
  float temperature;

  [[nodiscard]] float log_odds(float logit) const { return (logit - largest) / temperature; }

  [[nodiscard]] double mass(std::span<const float> logits) const {
    double sum = 0;
    for (const float logit : logits) {
      sum += std::exp(log_odds(logit));
    }
    return sum;
  }
};

// The logits that top_k keeps, in any order. Those that tie with the k-th stay.
std::vector<float> top_k_of(std::span<const float> logits, int top_k) {
  std::vector<float> kept(top_k);
  std::ranges::partial_sort_copy(logits, kept, std::greater());
  const float lowest = kept.back();
  kept.clear();
  std::ranges::copy_if(logits, std::back_inserter(kept),
                       [lowest](float logit) { return logit >= lowest; });
  return kept;
}

// The lowest logit that top_p keeps. Halving the range around its median takes linear time, where
// sorting a vocabulary would take longer than a small model's step.
float lowest_in_top_p(std::span<float> logits, float top_p, const Tempering& tempering) {
  double mass_left = top_p * tempering.mass(logits);
  // Tokens below this hold less than 1 - top_p together, and are most of a vocabulary.
  const float negligible = std::log((1 - top_p) / static_cast<float>(logits.size()));
  const auto tail = std::ranges::remove_if(
      logits, [&](float logit) { return tempering.log_odds(logit) < negligible; });
  logits = logits.first(logits.size() - tail.size());
  while (logits.size() > 1) {
    const std::size_t half = logits.size() / 2;
    std::ranges::nth_element(logits, logits.begin() + half, std::greater());
    const double upper_mass = tempering.mass(logits.first(half));
    if (upper_mass < mass_left) {
      mass_left -= upper_mass;
      logits = logits.subspan(half);
    } else {
      logits = logits.first(half);
    }
  }
  return logits[0];
}

// The lowest logit that top_k and top_p both keep.
float lowest_kept(std::span<const float> logits, const SamplingRule& rule,
                  const Tempering& tempering) {
  const bool has_top_k = rule.top_k > 0 && static_cast<std::size_t>(rule.top_k) < logits.size();
  if (!has_top_k && rule.top_p >= 1) {
    return std::numeric_limits<float>::lowest();
  }
  std::vector<float> kept =
      has_top_k ? top_k_of(logits, rule.top_k) : std::vector(logits.begin(), logits.end());
  return rule.top_p < 1 ? lowest_in_top_p(kept, rule.top_p, tempering) : std::ranges::min(kept);
}

}  // namespace

std::vector<TokenUse> token_uses(const SamplingRule& rule, const TokensSoFar& tokens,
                                 int vocab_size) {
  if (!rule.penalizes()) {
    return {};
  }
  std::vector<TokenUse> uses(vocab_size);
  for (const TokenId token : tokens.prompt) {
    uses.at(token) = kUsedInPrompt;
  }
  for (const TokenId token : tokens.reply) {
    uses.at(token) += kUsedInReply;
  }
  return uses;
}

TokenId sample_token(std::span<float> logits, std::span<const TokenUse> uses,
                     const SamplingRule& rule, int position, std::span<const TokenBias> biases,
                     std::span<const MaskWord> mask) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    return kNotFinite;
  }
  if (rule.penalizes()) {
    for (std::size_t token = 0; token < logits.size(); ++token) {
      logits[token] = penalized(logits[token], uses[token], rule);
    }
  }
  for (const TokenBias& bias : biases) {
    logits[bias.token] += position < bias.end_position ? bias.bias : 0;
  }
  for (TokenId token = 0; !mask.empty() && token < std::ssize(logits); ++token) {
    logits[token] = allows(mask.data(), token) ? logits[token] : -INFINITY;
  }
  auto winner = static_cast<TokenId>(std::ranges::max_element(logits) - logits.begin());
  if (!std::isfinite(logits[winner])) {
    return kNotFinite;
  }
  if (rule.temperature == 0) {
    return winner;
  }
  const Tempering tempering{logits[winner], rule.temperature};
  const float lowest_logit = lowest_kept(logits, rule, tempering);
  const float lowest_log_odds = std::log(rule.min_p);
  float best_score = gumbel_noise(rule.seed, position, winner);
  for (TokenId token = 0; token < std::ssize(logits); ++token) {
    const float log_odds = tempering.log_odds(logits[token]);
    if (logits[token] < lowest_logit || log_odds < lowest_log_odds ||
        log_odds + kMoreThanAnyNoise < best_score) {
      continue;
    }
    const float score = log_odds + gumbel_noise(rule.seed, position, token);
    if (score > best_score) {
      best_score = score;
      winner = token;
    }
  }
  return winner;
}

}  // namespace moerun
