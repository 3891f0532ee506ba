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
      capacity_(capacity),
      vocab_size_(model.vocab_size),
      parallel_(parallel),
      // A host backend computes inside `submit`, where a step ahead would only delay each token.
      queue_depth_(device == DeviceKind::cuda ? kMaxQueuedSteps : 1),
      pool_(capacity) {}

RequestId Engine::add(Request request) {
  const std::int64_t prompt_tokens = std::ssize(request.prompt);
  const std::int64_t context =
      std::min<std::int64_t>(capacity_.context, std::int64_t{capacity_.pages} * kPageTokens);
  if (prompt_tokens == 0) {
    fail("the prompt is empty");
  }
  if (prompt_tokens > context) {
    fail("the prompt has {} tokens, more than the context of {}", prompt_tokens, context);
  }
  if (request.max_tokens < 1) {
    fail("a reply must be allowed at least one token, not {}", request.max_tokens);
  }
  check_token_ids(request.prompt, vocab_size_, "the prompt");
  const auto positions =
      static_cast<int>(std::min(prompt_tokens + request.max_tokens - 1, context));
  waiting_.emplace(next_id_, Job{.request = std::move(request), .positions = positions});
  admit();
  return next_id_++;
}

void Engine::cancel(RequestId id) {
  if (const auto job = running_.extract(id)) {
    pool_.release(job.mapped().sequence);
  }
  waiting_.erase(id);
  std::erase_if(started_, [id](const StartEvent& event) { return event.request == id; });
  admit();
}

bool Engine::busy() const {
  const auto is_ready = [this](const auto& entry) { return tokens_ready(entry.second) > 0; };
  return !queued_.empty() || std::ranges::any_of(running_, is_ready);
}

Events Engine::advance() {
  while (std::ssize(queued_) < queue_depth_ && submit_step()) {
    ++steps_;
  }
  if (queued_.empty()) {
    return {};
  }
  const std::vector<RequestId> sampling = std::move(queued_.front());
  queued_.pop_front();
  const StepResult result = backend_.collect();
  std::vector<StartEvent> started = std::exchange(started_, {});
  std::vector<TokenEvent> events;
  for (std::size_t index = 0; index < sampling.size(); ++index) {
    const auto found = running_.find(sampling[index]);
    if (found == running_.end()) {
      continue;  // It ended after this step was queued.
    }
    Job& job = found->second;
    ++job.delivered;
    const TokenId token = result.sampled.at(index);
    events.push_back({sampling[index], token, finish_after(job, token)});
    if (events.back().finish != Finish::no) {
      cancel(sampling[index]);
    }
  }
  return {std::move(started), std::move(events)};
}

EngineStatistics Engine::statistics() const {
  return {.running = static_cast<int>(running_.size()),
          .waiting = static_cast<int>(waiting_.size())};
}

void Engine::admit() {
  while (!waiting_.empty() && std::ssize(running_) < parallel_ &&
         pool_.has_room(waiting_.begin()->second.positions)) {
    started_.push_back({waiting_.begin()->first, 0});
    Job& job = running_.insert(waiting_.extract(waiting_.begin())).position->second;
    job.sequence = pool_.acquire(job.positions);
    backend_.begin_sampling(job.sequence.slot(), job.request.sampling, {job.request.prompt});
  }
}

int Engine::tokens_ready(const Job& job) const {
  const int position = job.sequence.position();
  const int known = std::max(static_cast<int>(job.request.prompt.size()), position + 1);
  return std::max(std::min({known, job.positions, pause_position_}) - position, 0);
}

bool Engine::submit_step() {
  std::vector<StepSequence> step;
  std::vector<RequestId> sampling;
  int room = capacity_.step_tokens;
  // Prompts are fed in the order of arrival, so the sequences that decode come first.
  for (auto& [id, job] : running_) {
    const int count = std::min(tokens_ready(job), room);
    if (count == 0) {
      continue;
    }
    room -= count;
    const std::span<const TokenId> prompt = job.request.prompt;
    const int position = job.sequence.position();
    const bool samples = position + count >= std::ssize(prompt);
    const std::span<const TokenId> tokens = position < std::ssize(prompt)
                                                ? prompt.subspan(position, count)
                                                : std::span(&kLastSampled, 1);
    step.push_back(job.sequence.feed(tokens, samples ? StepOutput::sample : StepOutput::none));
    if (samples) {
      sampling.push_back(id);
    }
  }
  if (step.empty()) {
    return false;
  }
  backend_.submit(step);
  queued_.push_back(std::move(sampling));
  return true;
}

Finish Engine::finish_after(const Job& job, TokenId token) {
  const Request& request = job.request;
  if (token == kNotFinite) {
    return Finish::not_finite;
  }
  if (std::ranges::find(request.stop_tokens, token) != request.stop_tokens.end()) {
    return Finish::stop_token;
  }
  if (job.delivered == request.max_tokens) {
    return Finish::max_tokens;
  }
  return std::ssize(request.prompt) + job.delivered > job.positions ? Finish::context : Finish::no;
}

}  // namespace moerun
