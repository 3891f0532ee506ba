#include "backend/gpu/draft_queue.h"

#include <algorithm>

namespace moerun::gpu {

DraftQueue::DraftQueue(const StageModel& model, const Card& card, const Capacity& capacity)
    : draft_head_(model.draft_head().value()),
      head_(model.head().value()),
      lister_(draft_head_.tables().attention_kinds, card.multiprocessors,
              capacity_for_drafts(capacity)),
      list_bytes_(round_up(lister_.most_bytes(), Arena::kAlignment)),
      host_lists_(allocate_pinned(kMaxDrafts * list_bytes_)),
      device_lists_(allocate_on_device(kMaxDrafts * list_bytes_)),
      delivered_(allocate_pinned(sizeof(TokenId) * kMaxDrafts * kMaxProposals)) {}

std::vector<std::vector<TokenId>> DraftQueue::propose(PassSetting setting,
                                                      std::span<const Proposal> proposals,
                                                      std::span<const SamplingRule> rules,
                                                      std::vector<float>* logits) {
  Queue& queue = *setting.queues[0];
  const Sampler& sampler = head_.sampler();
  const auto read_logits = [&](int /*first*/, int count, const float* rows) {
    for (std::int64_t row = 0; logits != nullptr && row < count; ++row) {
      logits->resize(logits->size() + sampler.vocab_size);
      const std::span<float> last = std::span(*logits).last(sampler.vocab_size);
      queue.copy(last.data(), rows + row * sampler.stride, last.size_bytes());
      queue.wait();
    }
  };
  auto* const delivered = reinterpret_cast<TokenId*>(delivered_.get());
  std::vector<std::size_t> owners;  // Of each delivered token.
  const int passes = std::ranges::max(proposals, {}, &Proposal::drafts).drafts;
  for (int pass = 0; pass < passes; ++pass) {
    StepOutputs outputs;
    outputs.sampled = delivered + owners.size();
    std::vector<StepSequence> step;
    for (std::size_t index = 0; index < proposals.size(); ++index) {
      if (const Proposal& proposal = proposals[index]; pass < proposal.drafts) {
        const std::span token(pass == 0 ? &proposal.token : &kLastSampled, 1);
        step.push_back({proposal.slot, proposal.position + pass, token, {}, StepOutput::sample});
        outputs.phases.include(rules[proposal.slot]);
        owners.push_back(index);
      }
    }
    std::uint8_t* const on_host = host_lists_.get() + pass * list_bytes_;
    std::uint8_t* const on_device = device_lists_.get() + pass * list_bytes_;
    setting.step = lister_.write(step, 0, on_host, on_device);
    queue.copy_ahead(on_device, on_host, setting.step.bytes);
    draft_head_.draft(setting, head_, outputs, read_logits);
  }
  queue.wait();
  std::vector<std::vector<TokenId>> drafts(proposals.size());
  for (std::size_t index = 0; index < owners.size(); ++index) {
    drafts[owners[index]].push_back(delivered[index]);
  }
  return drafts;
}

}  // namespace moerun::gpu
