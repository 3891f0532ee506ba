// Decides which jobs run and which wait, within the slots and pages that there are.
#pragma once

#include <map>
#include <vector>

#include "engine/job.h"
#include "engine/sequence_cache.h"

namespace moerun {

class Scheduler {
 public:
  // Ids rise, so these are in the order of arrival.
  using Jobs = std::map<RequestId, Job>;

  Scheduler(Backend& backend, DeviceKind device, const Capacity& capacity,
            const ModelDescription& model, int parallel);

  [[nodiscard]] Jobs& running() { return running_; }
  [[nodiscard]] const Jobs& running() const { return running_; }

  void add(Job job);

  // Ends a job, if there is one with that id. The cache keeps what it fed, so every token that it
  // fed must have been delivered.
  void end(RequestId id);

  // Takes a running job whose logits were not finite. The cause may be in pages that another job
  // computed, so one that shared any waits to run again without the cache, and this returns true.
  // Otherwise the job has ended.
  bool retry(RequestId id);

  // Whether a job waits, and something has changed since `admit` left it waiting.
  [[nodiscard]] bool may_admit() const { return changed_ && !waiting_.empty(); }

  // Starts waiting jobs in order, while there is room. Returns those that had not run before.
  std::vector<StartEvent> admit();

  // Gives each job that decodes the page of its next token. Returns false if the pages run out.
  bool grow();

  // Sends the youngest job back to wait. No step may be queued.
  void preempt();

  // Caches the part of a prompt that a job has just submitted.
  void note_prefill(Job& job, int tokens);

  // All but the generated tokens.
  [[nodiscard]] EngineStatistics statistics() const;

 private:
  // A job waits while another, the leader, computes the first tokens of both.
  struct Lead {
    RequestId leader = 0;
    int length = 0;
  };

  [[nodiscard]] bool is_led(RequestId id) const;
  bool find_leader(const Job& job, const Prefix& prefix);
  [[nodiscard]] bool has_room(const Job& job, const Prefix& prefix) const;
  void start(Job& job, const Prefix& prefix);
  void plan_snapshots(Job& job, const Prefix& prefix);
  void release(Job& job);
  void purge_cache();

  Backend& backend_;
  int parallel_;
  SequenceCache cache_;
  Jobs waiting_;
  Jobs running_;
  std::map<RequestId, Lead> leads_;  // By the waiting job.
  bool changed_ = false;
  EngineStatistics totals_;
};

}  // namespace moerun
