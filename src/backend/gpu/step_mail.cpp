#include "backend/gpu/step_mail.h"

#include <algorithm>
#include <cmath>

namespace moerun::gpu {
namespace {

template <class T>
PinnedMemory pinned(std::int64_t count) {
  return allocate_pinned(count * std::int64_t{sizeof(T)});
}

template <class T>
T* as(const PinnedMemory& memory) {
  return reinterpret_cast<T*>(memory.get());
}

std::optional<Logprobs> with_top(const RowLogprobs& row, int top) {
  if (std::isnan(row.chosen)) {
    return std::nullopt;
  }
  return Logprobs{row.chosen, {row.top, row.top + top}};
}

}  // namespace

StepMail::StepMail(int vocab_size, const Capacity& capacity)
    : vocab_size_(vocab_size),
      masks_(pinned<MaskWord>(std::int64_t{most_sampled_rows(capacity)} * mask_words(vocab_size))),
      sampled_(pinned<TokenId>(most_sampled_rows(capacity))),
      sampled_logprobs_(pinned<RowLogprobs>(most_sampled_rows(capacity))),
      scores_(pinned<RowLogprobs>(capacity.step_tokens)) {}

StepOutputs StepMail::expect(Step step, std::span<const SamplingRule> rules) {
  SamplerPhases phases;
  std::int64_t logit_rows = 0;
  sampled_tops_.clear();
  scored_tops_.clear();
  for (const StepSequence& sequence : step) {
    sampled_tops_.insert(sampled_tops_.end(), sequence.sampled_rows(), sequence.top_logprobs);
    scored_tops_.insert(scored_tops_.end(), sequence.scored_rows(),
                        sequence.top_logprobs.value_or(0));
    if (sequence.output == StepOutput::sample) {
      phases.include(rules[sequence.slot]);
      phases.drafts = phases.drafts || sequence.drafts > 0;
    } else if (sequence.output == StepOutput::logits) {
      logit_rows += std::ssize(sequence.tokens);
    }
  }
  logits_.resize(logit_rows * vocab_size_);
  return {phases,
          as<MaskWord>(masks_),
          as<TokenId>(sampled_),
          as<RowLogprobs>(sampled_logprobs_),
          as<RowLogprobs>(scores_),
          logits_.data()};
}

void StepMail::write_masks(std::span<const MaskWord> masks) {
  std::ranges::copy(masks, as<MaskWord>(masks_));
}

StepResult StepMail::read() {
  const TokenId* sampled = as<TokenId>(sampled_);
  StepResult result{{sampled, sampled + sampled_tops_.size()}, std::move(logits_)};
  for (std::size_t row = 0; row < sampled_tops_.size(); ++row) {
    if (const std::optional<int> top = sampled_tops_[row]) {
      result.sampled_logprobs.push_back(
          with_top(as<RowLogprobs>(sampled_logprobs_)[row], std::min(*top, vocab_size_)));
    }
  }
  for (std::size_t row = 0; row < scored_tops_.size(); ++row) {
    result.scores.push_back(
        with_top(as<RowLogprobs>(scores_)[row], std::min(scored_tops_[row], vocab_size_)));
  }
  return result;
}

}  // namespace moerun::gpu
