// The step: the one unit of work that every backend runs.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/cache_layout.h"
#include "backend/kernel_choice.h"
#include "backend/sampling.h"
#include "base/numeric.h"

namespace moerun {

// As an input token: the token last sampled for this slot, which the host may not have seen yet.
// It lets the next step be queued while this one runs.
constexpr TokenId kLastSampled = -1;

// As a sampled token: the logits held a NaN or an infinity, so nothing was drawn.
constexpr TokenId kNotFinite = -2;

// The most steps that may be submitted and not yet collected.
constexpr int kMaxQueuedSteps = 2;

enum class StepOutput : std::uint8_t {
  none,
  sample,  // A token drawn from the last row's logits, by the slot's rule.
  logits,  // The logits of every row.
};

// The next tokens of one sequence. The spans need only outlive the call of `submit`.
struct StepSequence {
  int slot = 0;      // Owns the rings, recurrent states and sampling state. Unique in a step.
  int position = 0;  // Of the first token. The cache holds those before it.
  std::span<const TokenId> tokens;
  std::span<const int> pages;  // The page of each kPageTokens positions, the new ones included.
  StepOutput output = StepOutput::none;
};

// A ragged batch. Prefill, decode and any mixture of them are the same call.
using Step = std::span<const StepSequence>;

struct StepResult {
  std::vector<TokenId> sampled;  // One for each sequence that asked, in the step's order.
  std::vector<float> logits;     // [rows, vocab_size] of the sequences that asked, in order.
};

struct TokensSoFar {
  std::span<const TokenId> prompt;
  std::span<const TokenId> reply{};  // Not empty if a sequence resumes.
};

// What really ran, for `bench`.
struct BackendReport {
  MoePath moe_path = MoePath::none;    // In the last step.
  std::int64_t routed_blocks = 0;      // Expert blocks run, over all steps.
  std::int64_t distinct_experts = 0;   // The sum, over those, of the distinct experts chosen.
  std::int64_t peak_memory_bytes = 0;  // On the device; the resident set on a CPU.
};

// A model's weights and caches on one device. One thread at a time may use it. The engine has
// checked the ids, slots, pages and sizes of a step against the model and the Capacity.
class Backend {
 public:
  Backend() = default;
  virtual ~Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  // Sets how a slot samples from the next submitted step on. The penalties count these tokens,
  // and none that the slot sampled before.
  virtual void begin_sampling(int slot, const SamplingRule& rule, const TokensSoFar& tokens) = 0;

  // Queues a step, to run after those before it. A GPU returns at once.
  virtual void submit(Step step) = 0;

  // Waits for the oldest step that has not been collected.
  virtual StepResult collect() = 0;

  // Copies what a slot owns of its sequence: its recurrent states and window rings, which unlike
  // pages cannot be cut back. A copy to a spare slot is a snapshot, and a copy from it restores
  // one. It happens after the steps already submitted. Pages and sampling state are not touched.
  virtual void copy_slot(int from, int to) = 0;

  // Copies a page of the pool to another, in every paged layer, so that two sequences can go on
  // from the middle of it. It happens after the steps already submitted.
  virtual void copy_page(int from, int to) = 0;

  // Chooses kernels by this policy from the next step on. No step may be queued.
  virtual void set_policy(const KernelPolicy& policy) = 0;

  // No step may be queued.
  [[nodiscard]] virtual BackendReport report() const = 0;
};

}  // namespace moerun
