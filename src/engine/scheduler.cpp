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

void Scheduler::add(std::vector<Job> jobs) {
  Group& group = groups_[jobs.at(0).id()];
  group.turn = turns_++;
  for (Job& job : jobs) {
    const RequestId id = job.id();
    group.waiting.emplace(id, std::move(job));
    ++waiting_;
  }
  changed_ = true;
}

// For a job that has ended, this may be an earlier group, or none.
Scheduler::Groups::iterator Scheduler::group_of(RequestId id) {
  const auto next = groups_.upper_bound(id);
  return next == groups_.begin() ? groups_.end() : std::prev(next);
}

void Scheduler::end(RequestId id) {
  if (const auto job = running_.extract(id)) {
    release(job.mapped());
    --group_of(id)->second.running;
  } else if (const auto group = group_of(id);
             group != groups_.end() && group->second.waiting.erase(id) > 0) {
    group->second.lead.reset();
    --waiting_;
  } else {
    return;
  }
  leave_group(id);
}

void Scheduler::leave_group(RequestId id) {
  const auto group = group_of(id);
  if (group->second.running == 0 && group->second.waiting.empty()) {
    groups_.erase(group);
  }
  changed_ = true;
}

void Scheduler::release(Job& job) {
  if (!job.request().reuse_prefix || job.position() == 0) {
    cache_.discard(job.sequence());
    return;
  }
  if (job.has_replied() && job.position() == job.length()) {
    job.add_end(job.length() - 1);  // A template may write a stop token otherwise in the next turn.
  }
  cache_.retire(job.sequence(), job.transcript(), job.end_after(job.position()));
  if (job.has_replied()) {
    cache_.mark_sound(job.sequence());
  }
}

void Scheduler::send_back(Jobs::node_type job) {
  Group& group = group_of(job.key())->second;
  --group.running;
  group.lead.reset();
  group.waiting.insert(std::move(job));
  ++waiting_;
  changed_ = true;
}

bool Scheduler::retry(RequestId id) {
  auto entry = running_.extract(id);
  Job& job = entry.mapped();
  cache_.discard(job.sequence());
  if (!job.may_share()) {
    --group_of(id)->second.running;
    leave_group(id);
    return false;
  }
  purge_cache();
  job.leave_cache();
  send_back(std::move(entry));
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
  for (auto& [first, group] : groups_) {
    group.lead.reset();  // No leader will now leave its followers anything.
  }
  cache_.drop_unsound();
}

void Scheduler::admit(std::vector<StartEvent>& started) {
  changed_ = false;
  Group* group = next_group();
  for (; group != nullptr && std::ssize(running_) < parallel_; group = next_group()) {
    Job& job = group->waiting.begin()->second;
    const Prefix prefix =
        job.request().reuse_prefix ? cache_.find(job.transcript(), job.skippable()) : Prefix{};
    group->lead = find_leader(job, prefix);
    if (group->lead) {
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
    running_.insert(group->waiting.extract(group->waiting.begin()));
    --waiting_;
    ++group->running;
    group->turn = group->waiting.empty() ? group->turn : turns_++;
  }
  const auto runs_several = [](const auto& entry) { return entry.second.running > 1; };
  owes_turn_ =
      group != nullptr && group->running == 0 && std::ranges::any_of(groups_, runs_several);
}

Scheduler::Group* Scheduler::next_group() {
  const auto place = [](const Group& group) { return std::pair(group.running, group.turn); };
  Group* next = nullptr;
  for (auto& [first, group] : groups_) {
    if (!group.waiting.empty() && !is_led(group) &&
        (next == nullptr || place(group) < place(*next))) {
      next = &group;
    }
  }
  return next;
}

bool Scheduler::is_led(const Group& group) const {
  if (!group.lead) {
    return false;
  }
  const auto leader = running_.find(group.lead->leader);
  return leader != running_.end() && leader->second.position() < group.lead->length;
}

// A wait shows to the client, so it depends only on what the cache would have matched too. Copies
// of a prompt always wait, so that they read the same values as their repeat will.
std::optional<Scheduler::Lead> Scheduler::find_leader(const Job& job, const Prefix& prefix) {
  if (!job.shares_prompt()) {
    return std::nullopt;
  }
  for (auto& [id, other] : running_) {
    if (other.decodes() || !other.shares_prompt() ||
        other.request().cache_scope != job.request().cache_scope) {
      continue;
    }
    const int common = common_length(job.request().prompt, other.request().prompt);
    const bool has_all = common == other.prompt_length();
    const int shared = has_all ? common - 1 : other.end_before(std::min(common, job.skippable()));
    const int least = has_all && common == job.prompt_length() ? 1 : kWorthSharing;
    if (shared > other.position() && shared >= prefix.usable + least) {
      if (!has_all) {
        other.add_cut(shared);
      }
      return Lead{id, shared};
    }
  }
  return std::nullopt;
}

// A page is kept back for each running job, so that the new one is not preempted at once.
bool Scheduler::has_room(const Job& job, const Prefix& prefix) const {
  const auto may_grow = [](const auto& entry) { return entry.second.may_grow(); };
  return cache_.pages_left_after(prefix, job.length()) >= std::ranges::count_if(running_, may_grow);
}

void Scheduler::start(Job& job, const Prefix& prefix) {
  job.start(cache_.start(prefix, job.length()));
  backend_.begin_sampling(job.sequence().slot, job.request().sampling, job.so_far(), job.biases());
  if (job.shares_prompt()) {
    if (cache_.takes_snapshots()) {
      plan_snapshots(job, prefix);
    }
    mark_for_repeat(job);
  }
}

void Scheduler::plan_snapshots(Job& job, const Prefix& prefix) {
  for (const int position : job.request().snapshot_positions) {
    if (position > prefix.usable && position < job.prompt_length()) {
      job.add_cut(position);
    } else if (position > 0 && position <= prefix.usable) {
      // It stays wanted through any number of turns that start from later snapshots.
      cache_.find({job.request().cache_scope, job.tokens().first(position)}, position);
    }
  }
  // Where it leaves an earlier prompt, as after a system message, a third is likely to leave too.
  if (prefix.known >= prefix.usable + kWorthSharing && prefix.known < job.prompt_length()) {
    job.add_cut(prefix.known);
  }
}

// On a GPU, a position's values depend on the shape of the step that computed it. From this mark
// on, the job and its repeat have the same values, and steps of one token.
void Scheduler::mark_for_repeat(Job& job) {
  if (job.position() > 0 && job.position() == job.prompt_length() - 1) {
    cache_.mark(job.sequence(), job.transcript(), job.prompt_length());
  }
}

bool Scheduler::grow() {
  return std::ranges::all_of(running_, [this](auto& entry) {
    Job& job = entry.second;
    return !job.decodes() || cache_.grow(job.sequence(), job.position() + job.ready());
  });
}

int Scheduler::grow_for_drafts(Job& job, int drafts) {
  cache_.grow(job.sequence(), job.length() + drafts);
  const int room = static_cast<int>(job.sequence().pages.size()) * kPageTokens - job.length();
  return std::min(drafts, room);
}

void Scheduler::preempt() {
  const auto claim = [this](const auto& entry) {
    return std::pair(group_of(entry.first)->second.running, entry.first);
  };
  auto victim = running_.extract(std::ranges::max_element(running_, {}, claim));
  release(victim.mapped());
  send_back(std::move(victim));
  ++totals_.preemptions;
}

// Once the last token of the prompt is fed, no page is exchanged until the job ends.
void Scheduler::note_prefill(Job& job, int tokens) {
  totals_.prefilled_tokens += tokens;
  if (!job.shares_prompt() || job.position() >= job.prompt_length()) {
    return;
  }
  if (job.is_at_cut()) {
    cache_.mark(job.sequence(), job.transcript(), job.position());
  } else {
    cache_.publish(job.sequence(), job.transcript());
  }
  mark_for_repeat(job);
  changed_ = true;
}

EngineStatistics Scheduler::statistics() const {
  EngineStatistics statistics = totals_;
  statistics.running = static_cast<int>(running_.size());
  statistics.waiting = waiting_;
  statistics.pages_used = cache_.pool().used_pages();
  statistics.pages_cached = cache_.pool().cached_pages();
  statistics.pages_on_host = cache_.pool().held_host_pages();
  return statistics;
}

}  // namespace moerun
