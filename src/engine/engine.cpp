#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "model/description.h"

namespace moerun {
namespace {

template <class Item>
std::span<Item> take_first(std::span<Item>& items, std::int64_t count) {
  return std::exchange(items, items.subspan(count)).first(count);
}

}  // namespace

void require_finite(const TokenEvent& event) {
  if (event.finish == Finish::not_finite) {
    fail(
        "the logits are not finite, so no token was drawn: the weights may be damaged, or, with "
        "a q8 cache on a GPU, a key or query may be past the range of f16");
  }
}

Engine::Engine(Backend& backend, DeviceKind device, const Capacity& capacity,
               const ModelDescription& model, int parallel, const DraftSetting& drafts)
    : backend_(backend),
      context_(std::min(capacity.context, capacity.pages * kPageTokens)),
      vocab_size_(model.vocab_size),
      // A host backend computes inside `submit`, where a step ahead would only delay each token.
      queue_depth_(is_gpu(device) ? kMaxQueuedSteps : 1),
      planner_(step_limits(device, capacity, model.vocab_size)),
      draft_planner_(drafts, backend, capacity),
      scheduler_(backend, device, capacity, model, parallel) {}

RequestId Engine::add(Request request) {
  std::vector<Request> only;
  only.push_back(std::move(request));
  return add_choices(std::move(only));
}

RequestId Engine::add_choices(std::vector<Request> choices) {
  std::vector<Job> jobs;
  jobs.reserve(choices.size());
  for (Request& choice : choices) {
    jobs.emplace_back(next_id_ + std::ssize(jobs), std::move(choice), context_, vocab_size_);
  }
  scheduler_.add(std::move(jobs));
  return std::exchange(next_id_, next_id_ + std::ssize(choices));
}

bool Engine::busy() const {
  const auto is_ready = [this](const auto& entry) { return tokens_ready(entry.second) > 0; };
  return !queued_.empty() || scheduler_.may_admit() ||
         std::ranges::any_of(scheduler_.running(), is_ready);
}

// A mask depends on the token of the step before. So that step is collected, and the masks are
// made, while the device runs the forward pass of the masked one.
Events Engine::advance() {
  static_assert(kMaxQueuedSteps == 2, "one collected step must be all that masks wait for");
  Events events;
  while (std::ssize(queued_) < queue_depth_ && !waits_for_tokens() &&
         arrange_step(events.started) && submit_step()) {
    ++steps_;
    if (!awaits_masks_ || queued_.size() == 1) {
      complete_step();
    }
  }
  if (!queued_.empty()) {
    events.tokens = collect_step();
    complete_step();
    end_finished(events.tokens);
  }
  return events;
}

EngineStatistics Engine::statistics() const {
  EngineStatistics statistics = scheduler_.statistics();
  statistics.generated_tokens = generated_tokens_;
  statistics.drafts = drafts_;
  statistics.kept_drafts = kept_drafts_;
  return statistics;
}

int Engine::tokens_ready(const Job& job) const {
  return std::clamp(pause_position_ - job.position(), 0, job.ready());
}

// Drafts follow a token that the host knows, and only their step says where the next one starts.
bool Engine::waits_for_tokens() {
  const auto has_drafts = [](const Output& output) { return output.sampled_rows > 1; };
  return !queued_.empty() && (std::ranges::any_of(queued_.back(), has_drafts) ||
                              draft_planner_.wants_drafts(scheduler_, pause_position_));
}

// The queue drains before a preemption: its steps may end a job, and draw tokens that a preempted
// job needs to resume.
bool Engine::arrange_step(std::vector<StartEvent>& started) {
  while (true) {
    if (scheduler_.may_admit()) {
      scheduler_.admit(started);
    }
    if (!scheduler_.owes_turn() && scheduler_.grow()) {
      return true;
    }
    if (!queued_.empty()) {
      return false;
    }
    scheduler_.preempt();
  }
}

bool Engine::submit_step() {
  if (queued_.empty()) {
    draft_planner_.make_drafts(scheduler_, pause_position_);
  }
  std::vector<Share> offers;
  offers.reserve(scheduler_.running().size());
  for (auto& [id, job] : scheduler_.running()) {
    if (job.may_feed() && job.position() < pause_position_) {
      offers.push_back({&job, tokens_ready(job)});
    }
  }
  std::vector<StepSequence> step;
  std::vector<Output> outputs;
  for (const Share& share : planner_.plan(offers)) {
    if (!share.job->decodes()) {
      prefills_.push_back(share);
    }
    const StepSequence& part = step.emplace_back(share.job->feed(share.tokens));
    outputs.push_back({.request = share.job->id(),
                       .sampled_rows = part.sampled_rows(),
                       .scored_rows = part.scored_rows(),
                       .logit_rows = part.output == StepOutput::logits ? share.tokens : 0,
                       .has_logprobs = part.top_logprobs.has_value(),
                       .is_masked = part.is_masked});
    awaits_masks_ = awaits_masks_ || part.is_masked;
  }
  if (step.empty()) {
    return false;
  }
  backend_.submit(step);
  queued_.push_back(std::move(outputs));
  return true;
}

// Gives the last step its masks, and caches its prompts. Until then the backend takes no copies, so
// no job may end. A second call does nothing.
void Engine::complete_step() {
  if (std::exchange(awaits_masks_, false)) {
    const std::size_t words = mask_words(vocab_size_);
    masks_.clear();
    for (const Output& output : queued_.back()) {
      if (output.is_masked) {
        const std::size_t own = words * output.sampled_rows;
        masks_.resize(masks_.size() + own);
        scheduler_.running().at(output.request).fill_masks(std::span(masks_).last(own));
      }
    }
    backend_.apply_masks(masks_);
  }
  for (const Share& share : prefills_) {
    scheduler_.note_prefill(*share.job, share.tokens);
  }
  prefills_.clear();
}

std::vector<TokenEvent> Engine::collect_step() {
  const std::vector<Output> outputs = std::move(queued_.front());
  queued_.pop_front();
  StepResult result = backend_.collect();
  SequenceResult unread{result.sampled, result.sampled_logprobs, result.scores, result.logits};
  std::vector<TokenEvent> events;
  events.reserve(outputs.size());
  for (const Output& output : outputs) {
    const SequenceResult own{
        take_first(unread.sampled, output.sampled_rows),
        take_first(unread.sampled_logprobs, output.has_logprobs ? output.sampled_rows : 0),
        take_first(unread.scores, output.scored_rows),
        take_first(unread.logits, std::int64_t{output.logit_rows} * vocab_size_)};
    const auto found = scheduler_.running().find(output.request);
    if (found == scheduler_.running().end()) {
      continue;  // It ended after this step was queued.
    }
    found->second.read(own, events);
  }
  return events;
}

// Drops the events of jobs that are to run again.
void Engine::end_finished(std::vector<TokenEvent>& events) {
  for (TokenEvent& event : events) {
    drafts_ += event.drafts;
    kept_drafts_ += event.kept_drafts;
    if (event.finish != Finish::not_finite) {
      ++generated_tokens_;
      if (event.finish != Finish::no) {
        // A step that was queued ahead feeds this token, so the cache can keep that too.
        scheduler_.end(event.request);
      }
    } else if (scheduler_.retry(event.request)) {
      disown_queued_outputs(event.request);
      event.request = kNobody;
    }
  }
  std::erase_if(events, [](const TokenEvent& event) { return event.request == kNobody; });
}

void Engine::disown_queued_outputs(RequestId id) {
  for (std::vector<Output>& outputs : queued_) {
    for (Output& output : outputs) {
      output.request = output.request == id ? kNobody : output.request;
    }
  }
}

}  // namespace moerun
