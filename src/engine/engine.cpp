#include "engine/engine.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "model/description.h"

namespace moerun {

void require_finite(const TokenEvent& event) {
  if (event.finish == Finish::not_finite) {
    fail("the logits are not finite, so no token was drawn: the weights may be damaged");
  }
}

Engine::Engine(Backend& backend, DeviceKind device, const Capacity& capacity,
               const ModelDescription& model, int parallel)
    : backend_(backend),
      context_(std::min(capacity.context, capacity.pages * kPageTokens)),
      vocab_size_(model.vocab_size),
      // A host backend computes inside `submit`, where a step ahead would only delay each token.
      queue_depth_(is_gpu(device) ? kMaxQueuedSteps : 1),
      planner_(step_limits(device, capacity, model.vocab_size)),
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

Events Engine::advance() {
  Events events;
  while (std::ssize(queued_) < queue_depth_ && arrange_step(events.started) && submit_step()) {
    ++steps_;
  }
  if (!queued_.empty()) {
    events.tokens = collect_step();
  }
  return events;
}

EngineStatistics Engine::statistics() const {
  EngineStatistics statistics = scheduler_.statistics();
  statistics.generated_tokens = generated_tokens_;
  return statistics;
}

int Engine::tokens_ready(const Job& job) const {
  return std::clamp(pause_position_ - job.position(), 0, job.ready());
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
  std::vector<Share> offers;
  offers.reserve(scheduler_.running().size());
  for (auto& [id, job] : scheduler_.running()) {
    if (job.may_feed() && job.position() < pause_position_) {
      offers.push_back({&job, tokens_ready(job)});
    }
  }
  std::vector<StepSequence> step;
  std::vector<Output> outputs;
  std::vector<Share> prefills;
  for (const Share& share : planner_.plan(offers)) {
    if (!share.job->decodes()) {
      prefills.push_back(share);
    }
    const StepSequence& part = step.emplace_back(share.job->feed(share.tokens));
    if (part.output != StepOutput::none) {
      const int logit_rows = part.output == StepOutput::logits ? share.tokens : 0;
      outputs.push_back({share.job->id(), part.position, logit_rows});
    }
  }
  if (step.empty()) {
    return false;
  }
  backend_.submit(step);
  queued_.push_back(std::move(outputs));
  for (const Share& share : prefills) {
    scheduler_.note_prefill(*share.job, share.tokens);
  }
  return true;
}

std::vector<TokenEvent> Engine::collect_step() {
  const std::vector<Output> outputs = std::move(queued_.front());
  queued_.pop_front();
  const StepResult result = backend_.collect();
  std::size_t next_sampled = 0;
  std::span<const float> unread = result.logits;
  std::vector<TokenEvent> events;
  events.reserve(outputs.size());
  for (const Output& output : outputs) {
    const auto logits = unread.first(std::int64_t{output.logit_rows} * vocab_size_);
    unread = unread.subspan(logits.size());
    const TokenId sampled = logits.empty() ? result.sampled.at(next_sampled++) : 0;
    const auto found = scheduler_.running().find(output.request);
    if (found == scheduler_.running().end()) {
      continue;  // It ended after this step was queued.
    }
    Job& job = found->second;
    std::optional<TokenEvent> event =
        logits.empty() ? job.deliver(sampled) : job.read_logits(logits, output.position);
    if (!event) {
      continue;
    }
    if (event->finish != Finish::not_finite) {
      ++generated_tokens_;
      if (event->finish != Finish::no) {
        // A step that was queued ahead feeds this token, so the cache can keep that too.
        scheduler_.end(output.request);
      }
    } else if (scheduler_.retry(output.request)) {
      disown_queued_outputs(output.request);
      continue;
    }
    events.push_back(std::move(*event));
  }
  return events;
}

void Engine::disown_queued_outputs(RequestId id) {
  for (std::vector<Output>& outputs : queued_) {
    for (Output& output : outputs) {
      output.request = output.request == id ? kNobody : output.request;
    }
  }
}

}  // namespace moerun
