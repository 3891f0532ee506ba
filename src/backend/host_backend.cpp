#include "backend/host_backend.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "backend/host_info.h"
#include "backend/host_sampling.h"

namespace moerun {
namespace {

int output_rows(const StepSequence& sequence) {
  if (sequence.output == StepOutput::logits) {
    return static_cast<int>(sequence.tokens.size());
  }
  return sequence.output == StepOutput::sample ? 1 : 0;
}

}  // namespace

HostBackend::HostBackend(int vocab_size, const Capacity& capacity, const KernelPolicy& policy)
    : vocab_size_(vocab_size), policy_(policy), slots_(capacity.slots) {}

void HostBackend::begin_sampling(int slot, const SamplingRule& rule, const TokensSoFar& tokens) {
  Slot& state = slots_.at(slot);
  state.rule = rule;
  state.uses = token_uses(rule, tokens, vocab_size_);
}

void HostBackend::submit(Step step) {
  std::vector<HostRow> rows;
  std::vector<int> outputs;
  for (const StepSequence& sequence : step) {
    const int first_output = static_cast<int>(sequence.tokens.size()) - output_rows(sequence);
    for (int index = 0; index < std::ssize(sequence.tokens); ++index) {
      if (index >= first_output) {
        outputs.push_back(static_cast<int>(rows.size()));
      }
      const TokenId token = sequence.tokens[index];
      rows.push_back({token == kLastSampled ? slots_.at(sequence.slot).last_sampled : token,
                      sequence.position + index, sequence.slot, sequence.pages.data()});
    }
  }
  StepResult result;
  result.logits.resize(outputs.size() * vocab_size_);
  forward(rows, outputs, result.logits);

  // Rows that were only sampled are squeezed out, in place: logits can be large.
  auto unread = result.logits.begin();
  auto kept_end = result.logits.begin();
  for (const StepSequence& sequence : step) {
    const std::span<float> logits(unread, std::int64_t{output_rows(sequence)} * vocab_size_);
    if (sequence.output == StepOutput::sample) {
      result.sampled.push_back(sample(sequence, logits));
    } else {
      if (kept_end != unread) {
        std::ranges::copy(logits, kept_end);
      }
      kept_end += std::ssize(logits);
    }
    unread += std::ssize(logits);
  }
  result.logits.erase(kept_end, result.logits.end());
  results_.push_back(std::move(result));
}

TokenId HostBackend::sample(const StepSequence& sequence, std::span<float> logits) {
  Slot& slot = slots_.at(sequence.slot);
  const int position = sequence.position + static_cast<int>(sequence.tokens.size()) - 1;
  const TokenId token = sample_token(logits, slot.uses, slot.rule, position);
  if (token != kNotFinite) {
    slot.last_sampled = token;
    if (slot.rule.penalizes()) {
      slot.uses[token] += kUsedInReply;
    }
  }
  return token;
}

StepResult HostBackend::collect() {
  if (results_.empty()) {
    throw std::logic_error("no step is waiting to be collected");
  }
  StepResult result = std::move(results_.front());
  results_.pop_front();
  return result;
}

BackendReport HostBackend::report() const {
  BackendReport report = report_;
  report.peak_memory_bytes = peak_resident_bytes();
  return report;
}

void HostBackend::record_routing(MoePath path, std::span<const int> chosen_experts) {
  std::vector<bool> chosen(chosen_experts.empty() ? 0 : std::ranges::max(chosen_experts) + 1);
  for (const int expert : chosen_experts) {
    chosen[expert] = true;
  }
  report_.moe_path = path;
  report_.routed_blocks += 1;
  report_.distinct_experts += std::count(chosen.begin(), chosen.end(), true);
}

}  // namespace moerun
