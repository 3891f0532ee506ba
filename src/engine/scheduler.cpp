#include "engine/scheduler.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace moerun {
namespace {

// Fewer shared tokens are not worth a wait or a snapshot.
constexpr int kWorthSharing = 64;

}  // namespace

Scheduler::Scheduler(Backend& backend, DeviceKind device, const Capacity& capacity,
                     const ModelDescription& model, int parallel)
    : backend_(backend),
      parallel_(std::min(parallel, capacity.slots)),
      cache_(backend, device, capacity, model) {}

void Scheduler::add(Job job) {
  const RequestId id = job.id();
  waiting_.emplace(id, std::move(job));
  changed_ = true;
}

void Scheduler::end(RequestId id) {
  if (const auto job = running_.extract(id)) {
    release(job.mapped());
  }
  waiting_.erase(id);
  leads_.erase(id);
  changed_ = true;
}

void Scheduler::release(Job& job) {
  if (!job.request().reuse_prefix || job.position() == 0) {
    cache_.discard(job.sequence());
    return;
  }
  cache_.retire(job.sequence(), job.tokens());
  if (job.has_replied()) {
    cache_.mark_sound(job.sequence());
  }
}

bool Scheduler::retry(RequestId id) {
  auto entry = running_.extract(id);
  Job& job = entry.mapped();
  cache_.discard(job.sequence());
  leads_.erase(id);
  changed_ = true;
  if (!job.may_share()) {
    return false;
  }
  purge_cache();
  job.leave_cache();
  waiting_.insert(std::move(entry));
  return true;
}

// A prompt is cached as it is submitted, before its logits show whether it is finite. And a NaN can
// reach the earlier tokens of its step, so even a prefix of good tokens may be spoiled.
void Scheduler::purge_cache() {
  for (auto& [id, job] : running_) {
    if (job.has_replied()) {
      cache_.mark_sound(job.sequence());
    } else {
      job.leave_cache();
    }
  }
  leads_.clear();  // No leader will now leave its followers anything.
  cache_.drop_unsound();
}

std::vector<StartEvent> Scheduler::admit() {
  std::vector<StartEvent> started;
  changed_ = false;
  for (auto next = waiting_.begin(); next != waiting_.end() && std::ssize(running_) < parallel_;) {
    const auto entry = next++;
    Job& job = entry->second;
    if (is_led(job.id())) {
      continue;
    }
    const Prefix prefix = job.request().reuse_prefix ? cache_.find(job.skippable()) : Prefix{};
    if (find_leader(job, prefix)) {
      continue;
    }
    if (!has_room(job, prefix)) {
      break;  // If later jobs could pass it, it might wait for ever.
    }
    if (!job.has_started()) {
      started.push_back({job.id(), prefix.usable});
      totals_.reused_tokens += prefix.usable;
    }
    start(job, prefix);
    running_.insert(waiting_.extract(entry));
  }
  return started;
}

bool Scheduler::is_led(RequestId id) const {
  const auto lead = leads_.find(id);
  if (lead == leads_.end()) {
    return false;
  }
  const auto leader = running_.find(lead->second.leader);
  return leader != running_.end() && leader->second.position() < lead->second.length;
}

bool Scheduler::find_leader(const Job& job, const Prefix& prefix) {
  if (!job.request().reuse_prefix) {
    return false;
  }
  for (auto& [id, other] : running_) {
    if (other.decodes() || !other.request().reuse_prefix) {
      continue;
    }
    const int shared = common_length(job.skippable(), other.tokens());
    if (shared > other.position() && shared >= prefix.usable + kWorthSharing) {
      other.add_cut(shared);
      leads_[job.id()] = {id, shared};
      return true;
    }
  }
  return false;
}

// A page is kept back for each running job, so that the new one is not preempted at once.
bool Scheduler::has_room(const Job& job, const Prefix& prefix) const {
  const auto may_grow = [](const auto& entry) { return entry.second.may_grow(); };
  return cache_.pages_left_after(prefix, job.length()) >= std::ranges::count_if(running_, may_grow);
}

void Scheduler::start(Job& job, const Prefix& prefix) {
  job.start(cache_.start(prefix, job.length()));
  backend_.begin_sampling(job.sequence().slot, job.request().sampling, job.so_far());
  if (job.request().reuse_prefix && cache_.takes_snapshots()) {
    plan_snapshots(job, prefix);
  }
}

void Scheduler::plan_snapshots(Job& job, const Prefix& prefix) {
  const Request& request = job.request();
  const int prompt_length = static_cast<int>(request.prompt.size());
  for (const int position : request.snapshot_positions) {
    if (position > prefix.usable && position <= prompt_length) {
      job.add_cut(position);
    } else if (position > 0 && position <= prefix.usable) {
      // It stays wanted through any number of turns that start from later snapshots.
      cache_.find(job.tokens().first(position));
    }
  }
  if (request.snapshot_positions.empty()) {
    job.add_cut(prompt_length - 1);  // The same prompt again needs its last token's logits.
  }
  // Where it leaves an earlier prompt, as after a system message, a third is likely to leave too.
  if (prefix.known >= prefix.usable + kWorthSharing) {
    job.add_cut(prefix.known);
  }
}

bool Scheduler::grow() {
  return std::ranges::all_of(running_, [this](auto& entry) {
    Job& job = entry.second;
    return !job.decodes() || cache_.grow(job.sequence(), job.position() + job.ready());
  });
}

void Scheduler::preempt() {
  auto youngest = running_.extract(std::prev(running_.end()));
  release(youngest.mapped());
  waiting_.insert(std::move(youngest));
  ++totals_.preemptions;
  changed_ = true;
}

void Scheduler::note_prefill(Job& job, int tokens) {
  totals_.prefilled_tokens += tokens;
  if (!job.request().reuse_prefix) {
    return;
  }
  if (job.is_at_cut()) {
    cache_.snapshot(job.sequence(), job.tokens());
  } else {
    cache_.publish(job.sequence(), job.tokens());
  }
  changed_ = true;
}

EngineStatistics Scheduler::statistics() const {
  EngineStatistics statistics = totals_;
  statistics.running = static_cast<int>(running_.size());
  statistics.waiting = static_cast<int>(waiting_.size());
  statistics.pages_used = cache_.pool().used_pages();
  statistics.pages_cached = cache_.pool().cached_pages();
  return statistics;
}

}  // namespace moerun
