// The rule of backend/sampling.h, on the device.
#pragma once

#include <compare>

#include "backend/gpu/kernels/common/launch.h"
#include "backend/gpu/kernels/common/step_rows.h"
#include "backend/logprobs.h"
#include "backend/sampling.h"

namespace moerun::gpu {

constexpr int kSamplerBins = 2048;

// Tokens fall into groups by their id modulo this. The k-th largest of the groups' maxima leaves
// little more than k logits above it, so a top-k up to kMostFewTokens needs no histogram.
constexpr int kSamplerGroups = 256;
constexpr int kMostFewTokens = 128;

struct alignas(16) Contender {
  float logit;
  TokenId token;
  unsigned long long weight;
};

MOERUN_HOST_DEVICE inline int most_contenders(int vocab_size) {
  return kMostFewTokens * ceil_div(vocab_size, kSamplerGroups);
}

MOERUN_HOST_DEVICE inline bool keeps_few(const SamplingRule& rule) {
  return rule.temperature > 0 && rule.top_k > 0 && rule.top_k <= kMostFewTokens;
}

// What the sampler's kernels hand to one another, for one row. It starts as zeros.
struct SamplerState {
  unsigned long long bins[kSamplerBins];  // Zero between kernels.
  unsigned long long best;                // Likewise: a score's order key above its token's.
  unsigned arrivals;                      // Likewise.
  unsigned not_finite;                    // Likewise.
  unsigned contenders;                    // Likewise.
  unsigned ties;                          // Likewise.
  unsigned group_tops[kSamplerGroups];    // Order keys; zero between steps.
  float top;                              // The largest logit.
  unsigned floor;                         // The order key of the smallest logit that is kept.
  unsigned prefix;                        // The bits of the next floor that are known so far.
  unsigned long long needed;              // The weight still to be gathered below that prefix.
  bool is_done;
};

// The kernels that some row of the step needs. A greedy step needs one in all.
struct SamplerPhases {
  bool few = false;
  bool top_k = false;
  bool top_p = false;
  bool draw = false;
  bool drafts = false;

  void include(const SamplingRule& rule) {
    const bool draws = rule.temperature > 0 && !keeps_few(rule);
    few = few || keeps_few(rule);
    top_k = top_k || (draws && rule.top_k > 0);
    top_p = top_p || (draws && rule.top_p < 1);
    draw = draw || draws;
  }
  auto operator<=>(const SamplerPhases&) const = default;
};

struct SlotRule {
  SamplingRule rule;
  int bias_count = 0;
  TokenBias biases[kMaxBiases];
};

// Blocks are [parts of the vocabulary, rows].
struct Sampler {
  static constexpr const char* kName = "sample";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kThreads = kSamplerGroups;
  static constexpr int kThreadLogits = 8;

  SamplerPhases phases;
  const StepRow* rows = nullptr;  // Those that are sampled.
  const Draw* draws = nullptr;    // For each.
  const float* logits = nullptr;  // [rows, stride]
  float* adjusted = nullptr;      // By the rule's first step. They may be the same memory.
  int stride = 0;
  int vocab_size = 0;
  SlotRule* rules = nullptr;        // [slots]
  TokenUse* uses = nullptr;         // [slots, vocab_size]
  const MaskWord* masks = nullptr;  // [masked rows, mask_words()], in the host's memory.
  SamplerState* states = nullptr;   // [rows]
  Contender* contenders = nullptr;  // [rows, most_contenders(vocab_size)]
  TokenId* drawn = nullptr;         // [rows]
  TokenId* last_sampled = nullptr;  // [slots]
  TokenId* delivered = nullptr;     // As `drawn`, in the host's memory.
};

struct RowLogprobs {
  float chosen;  // NaN if a logit is not finite.
  Candidate top[kMaxTopLogprobs];
};

// A block takes a row.
struct FindLogprobs {
  static constexpr const char* kName = "logprobs";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kThreads = 1024;

  const float* logits = nullptr;  // [rows, stride]
  int stride = 0;
  int vocab_size = 0;
  const TokenId* chosen = nullptr;   // [rows]
  RowLogprobs* delivered = nullptr;  // [rows], in the host's memory.
};

void launch_kernel(Queue& queue, const Sampler& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const FindLogprobs& job, const LaunchShape& shape);

}  // namespace moerun::gpu
