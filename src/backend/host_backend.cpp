#include "backend/host_backend.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "backend/host_info.h"
#include "backend/host_sampling.h"

namespace moerun {
namespace {

int output_rows(const StepSequence& sequence) {
  if (sequence.output == StepOutput::logits || sequence.scores_tokens) {
    return static_cast<int>(sequence.tokens.size());
  }
  return sequence.sampled_rows();
}

}  // namespace

HostBackend::HostBackend(int vocab_size, const Capacity& capacity, const KernelPolicy& policy)
    : vocab_size_(vocab_size), policy_(policy), slots_(capacity.slots) {}

void HostBackend::begin_sampling(int slot, const SamplingRule& rule, const TokensSoFar& tokens,
                                 std::span<const TokenBias> biases) {
  Slot& state = slots_.at(slot);
  state.rule = rule;
  state.uses = token_uses(rule, tokens, vocab_size_);
  state.biases.assign(biases.begin(), biases.end());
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
                      sequence.position + index, sequence.slot, sequence.pages.data(),
                      index >= std::ssize(sequence.tokens) - sequence.drafts});
    }
  }
  StepResult result;
  result.logits.resize(outputs.size() * vocab_size_);
  forward(rows, outputs, result.logits);

  // Rows whose logits were not asked for are squeezed out, in place: logits can be large.
  auto unread = result.logits.begin();
  auto kept_end = result.logits.begin();
  for (const StepSequence& sequence : step) {
    const std::span<float> logits(unread, std::int64_t{output_rows(sequence)} * vocab_size_);
    read_rows(sequence, logits, result);
    if (sequence.output == StepOutput::logits) {
      if (kept_end != unread) {
        std::ranges::copy(logits, kept_end);
      }
      kept_end += std::ssize(logits);
    }
    unread += std::ssize(logits);
  }
  result.logits.erase(kept_end, result.logits.end());
  results_.push_back(std::move(result));
  if (std::ranges::none_of(step, &StepSequence::is_masked)) {
    apply_masks({});
  }
}

void HostBackend::read_rows(const StepSequence& sequence, std::span<const float> logits,
                            StepResult& result) {
  for (int row = 0; row < sequence.scored_rows(); ++row) {
    result.scores.push_back(logprobs_of(logits.first(vocab_size_), sequence.token_after(row),
                                        sequence.top_logprobs.value_or(0)));
    logits = logits.subspan(vocab_size_);
  }
  if (sequence.output == StepOutput::sample) {
    const std::span<const TokenId> drafts = sequence.tokens.last(sequence.drafts);
    const int end = sequence.position + static_cast<int>(sequence.tokens.size());
    draws_.push_back({sequence,
                      end - sequence.sampled_rows(),
                      {drafts.begin(), drafts.end()},
                      {logits.begin(), logits.end()}});
  }
}

void HostBackend::apply_masks(std::span<const MaskWord> masks) {
  for (Draw& draw : std::exchange(draws_, {})) {
    const int words =
        draw.sequence.is_masked ? draw.sequence.sampled_rows() * mask_words(vocab_size_) : 0;
    sample(draw, masks.first(words), results_.back());
    masks = masks.subspan(words);
  }
}

void HostBackend::sample(Draw& draw, std::span<const MaskWord> masks, StepResult& result) {
  const StepSequence& sequence = draw.sequence;
  Slot& slot = slots_.at(sequence.slot);
  const std::size_t words = masks.size() / sequence.sampled_rows();
  bool is_reached = true;
  for (int row = 0; row < sequence.sampled_rows(); ++row) {
    const auto logits =
        std::span(draw.logits).subspan(std::int64_t{row} * vocab_size_, vocab_size_);
    std::vector<float> raw(logits.begin(), sequence.top_logprobs ? logits.end() : logits.begin());
    const TokenId token = is_reached
                              ? sample_token(logits, slot.uses, slot.rule, draw.position + row,
                                             slot.biases, masks.subspan(row * words, words))
                              : kNotFinite;
    result.sampled.push_back(token);
    if (sequence.top_logprobs) {
      result.sampled_logprobs.push_back(
          token == kNotFinite ? std::nullopt : logprobs_of(raw, token, *sequence.top_logprobs));
    }
    if (token == kNotFinite) {
      is_reached = false;
      continue;
    }
    is_reached = row < sequence.drafts && (sequence.simulated_kept ? row < *sequence.simulated_kept
                                                                   : token == draw.drafts[row]);
    slot.last_sampled = token;
    if (slot.rule.penalizes()) {
      slot.uses[is_reached ? draw.drafts[row] : token] += kUsedInReply;
    }
  }
}

StepResult HostBackend::collect() {
  if (results_.empty()) {
    throw std::logic_error("no step is waiting to be collected");
  }
  StepResult result = std::move(results_.front());
  results_.pop_front();
  return result;
}

std::vector<std::vector<TokenId>> HostBackend::propose(std::span<const Proposal> proposals,
                                                       std::vector<float>* logits) {
  std::vector<std::vector<TokenId>> drafts(proposals.size());
  const int passes = std::ranges::max(proposals, {}, &Proposal::drafts).drafts;
  for (int pass = 0; pass < passes; ++pass) {
    std::vector<HostRow> rows;
    std::vector<std::size_t> owners;
    for (std::size_t index = 0; index < proposals.size(); ++index) {
      if (const Proposal& proposal = proposals[index]; pass < proposal.drafts) {
        const TokenId token = pass == 0 ? proposal.token : std::max(drafts[index].back(), 0);
        rows.push_back({token, proposal.position + pass, proposal.slot, proposal.pages.data()});
        owners.push_back(index);
      }
    }
    std::vector<float> all(rows.size() * vocab_size_);
    forward_draft_head(rows, all);
    if (logits != nullptr) {
      logits->insert(logits->end(), all.begin(), all.end());
    }
    for (std::size_t row = 0; row < rows.size(); ++row) {
      const Slot& slot = slots_.at(rows[row].slot);
      drafts[owners[row]].push_back(
          sample_token(std::span(all).subspan(row * vocab_size_, vocab_size_), slot.uses, slot.rule,
                       rows[row].position, slot.biases));
    }
  }
  return drafts;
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
