// The step: the one unit of work that every backend runs.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backend/cache_layout.h"
#include "backend/kernel_choice.h"
#include "backend/logprobs.h"
#include "backend/sampling.h"
#include "base/numeric.h"

namespace moerun {

// As an input token: the token last sampled for this slot, which the host may not have seen yet.
// It lets the next step be queued while this one runs.
constexpr TokenId kLastSampled = -1;

// As a sampled token: the logits held a NaN or an infinity, or a mask allowed nothing.
constexpr TokenId kNotFinite = -2;

// The most steps that may be submitted and not yet collected.
constexpr int kMaxQueuedSteps = 2;

// The most drafts of one sequence in a step, and of all.
constexpr int kMaxDrafts = 7;
constexpr int kMaxStepDrafts = 32;

enum class StepOutput : std::uint8_t {
  none,
  sample,  // A token by the slot's rule, from the last row before the drafts and from each draft.
  logits,  // The logits of every row.
};

// The next tokens of one sequence. The spans need only outlive the call of `submit`.
struct StepSequence {
  int slot = 0;      // Owns the rings, recurrent states and sampling state. Unique in a step.
  int position = 0;  // Of the first token. The cache holds those before it.
  std::span<const TokenId> tokens;
  std::span<const int> pages;  // The page of each kPageTokens positions, the new ones included.
  StepOutput output = StepOutput::none;

  // The last so many tokens are guesses, after exactly one that is not. A draft is kept while it
  // equals the token sampled from the row before it, and the slot's penalties and kLastSampled then
  // go by that. The slot's next step may start at any draft's position, or after the last.
  int drafts = 0;
  std::optional<int> simulated_kept{};  // For `bench`: keeps so many, whatever was sampled.

  bool is_masked = false;  // Its sampling waits for apply_masks.

  // If set, each sampled token has its Logprobs, with so many of the likeliest tokens.
  std::optional<int> top_logprobs{};
  // With that, each row but a sampled one gives the Logprobs of the token after it.
  bool scores_tokens = false;
  TokenId next_token = 0;  // The one after `tokens`, unless the last row is sampled.

  [[nodiscard]] int sampled_rows() const { return output == StepOutput::sample ? drafts + 1 : 0; }
  [[nodiscard]] int scored_rows() const {
    return scores_tokens ? static_cast<int>(tokens.size()) - sampled_rows() : 0;
  }
  [[nodiscard]] TokenId token_after(int row) const {
    return row + 1 < std::ssize(tokens) ? tokens[row + 1] : next_token;
  }
};

// A ragged batch. Prefill, decode and any mixture of them are the same call.
using Step = std::span<const StepSequence>;

// Each list is in the step's order, and has the sequences that asked.
struct StepResult {
  std::vector<TokenId> sampled;  // For each sampled row. Those after a wrong draft mean nothing.
  std::vector<float> logits;     // [rows, vocab_size]
  // Empty where a logit was not finite.
  std::vector<std::optional<Logprobs>> sampled_logprobs{};
  std::vector<std::optional<Logprobs>> scores{};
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

  // With experts in host memory.
  std::int64_t needed_experts = 0;  // On the card, summed over blocks and steps.
  std::int64_t missed_experts = 0;  // Those of them that had to be fetched.
  double link_bytes_per_s = 0;      // Of a copy from pinned memory, as the model loaded.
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
  virtual void begin_sampling(int slot, const SamplingRule& rule, const TokensSoFar& tokens,
                              std::span<const TokenBias> biases) = 0;

  // Queues a step, to run after those before it. A GPU returns at once.
  virtual void submit(Step step) = 0;

  // Ends the last step, if it has masked sequences. Until then only earlier steps may be collected,
  // and nothing else called. `masks` is [the sampled rows of those sequences, mask_words()].
  virtual void apply_masks(std::span<const MaskWord> masks) = 0;

  // Waits for the oldest step that has not been collected.
  virtual StepResult collect() = 0;

  // Copies what a slot owns of its sequence: its recurrent states and window rings, which unlike
  // pages cannot be cut back. A copy to a spare slot is a snapshot, and a copy from it restores
  // one. It happens after the steps already submitted. Pages and sampling state are not touched.
  // One of the two may be among Capacity::host_slots.
  virtual void copy_slot(int from, int to) = 0;

  // Copies a page of the pool to another, in every paged layer, so that two sequences can go on
  // from the middle of it. It happens after the steps already submitted. One of the two may be
  // among Capacity::host_pages.
  virtual void copy_page(int from, int to) = 0;

  // Chooses kernels by this policy from the next step on. No step may be queued.
  virtual void set_policy(const KernelPolicy& policy) = 0;

  // No step may be queued.
  [[nodiscard]] virtual BackendReport report() const = 0;
};

}  // namespace moerun
