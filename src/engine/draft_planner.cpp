#include "engine/draft_planner.h"

#include <algorithm>
#include <utility>

#include "model/description.h"

namespace moerun {

static_assert(kMaxDraftingStreams <= kMaxProposals);

DraftSetting draft_setting(DraftMode mode, DeviceKind device, const Capacity& capacity,
                           const ModelDescription& model) {
  if (mode == DraftMode::off) {
    return {};
  }
  return {mode, model.draft_head.has_value(), draft_costs(device, capacity, model)};
}

DraftPlanner::DraftPlanner(const DraftSetting& setting, Backend& backend, const Capacity& capacity)
    : setting_(setting),
      drafters_{setting.mode != DraftMode::mtp,
                setting.mode != DraftMode::ngram && setting.has_head},
      proposer_(drafters_.head ? &dynamic_cast<Proposer&>(backend) : nullptr),
      step_tokens_(capacity.step_tokens) {}

bool DraftPlanner::wants_drafts(Scheduler& scheduler, int end_position) const {
  return !choose(scheduler, end_position).empty();
}

void DraftPlanner::make_drafts(Scheduler& scheduler, int end_position) const {
  std::vector<Proposal> proposals;
  std::vector<Job*> proposers;
  for (const auto& [job, choice] : choose(scheduler, end_position)) {
    const int drafts = scheduler.grow_for_drafts(*job, choice.drafts);
    if (drafts > 0 && choice.uses_head) {
      const Sequence& sequence = job->sequence();
      proposals.push_back({sequence.slot, sequence.position, job->tokens().back(), drafts,
                           std::span(sequence.pages).first(pages_for(job->length() + drafts))});
      proposers.push_back(job);
    } else if (drafts > 0) {
      job->draft_from_ngrams(drafts);
    }
  }
  if (!proposals.empty()) {
    const std::vector<std::vector<TokenId>> drafts = proposer_->propose(proposals, nullptr);
    for (std::size_t index = 0; index < proposers.size(); ++index) {
      proposers[index]->draft_from_head(drafts[index]);
    }
  }
}

// A prompt's steps have the card to themselves: drafts would keep the next from being queued.
std::vector<DraftPlanner::Order> DraftPlanner::choose(Scheduler& scheduler,
                                                      int end_position) const {
  const auto prefills = [](const auto& entry) { return !entry.second.decodes(); };
  if (setting_.mode == DraftMode::off || std::ssize(scheduler.running()) > kMaxDraftingStreams ||
      std::ranges::any_of(scheduler.running(), prefills)) {
    return {};
  }
  std::vector<Job*> jobs;
  std::vector<DraftOffer> offers;
  for (auto& [id, job] : scheduler.running()) {
    if (job.may_feed() && job.position() < end_position) {
      jobs.push_back(&job);
      offers.push_back(job.offer_drafts(drafters_, end_position));
    }
  }
  if (jobs.empty()) {
    return {};
  }
  const int most = std::min(kMaxStepDrafts, step_tokens_ - static_cast<int>(jobs.size()));
  const std::vector<DraftChoice> choices =
      choose_drafts(setting_.mode, setting_.costs, offers, most);
  std::vector<Order> orders;
  for (std::size_t index = 0; index < jobs.size(); ++index) {
    if (choices[index].drafts > 0) {
      orders.push_back({jobs[index], choices[index]});
    }
  }
  return orders;
}

}  // namespace moerun
