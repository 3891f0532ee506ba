// Decides which jobs run and which wait, within the slots and pages that there are.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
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

  // The jobs are a group: the choices of one client's request. Their ids follow all earlier ones.
  void add(std::vector<Job> jobs);

  // Ends a job, if there is one with that id. The cache keeps what it fed, so every token that it
  // fed must have been delivered.
  void end(RequestId id);

  // Takes a running job whose logits were not finite. The cause may be in pages that another job
  // computed, so one that shared any waits to run again without the cache, and this returns true.
  // Otherwise the job has ended.
  bool retry(RequestId id);

  // Whether a job waits, and something has changed since `admit` left it waiting.
  [[nodiscard]] bool may_admit() const { return changed_ && waiting_ > 0; }

  // Starts waiting jobs while there is room: from the group with the fewest that run, and among
  // such groups in turns. Adds the events of those that had not run before.
  void admit(std::vector<StartEvent>& started);

  // Whether `admit` has just found no room for a group that runs nothing, while another runs
  // several jobs. One of those is then to be preempted.
  [[nodiscard]] bool owes_turn() const { return owes_turn_ && !changed_; }

  // Gives each job that decodes the page of its next token. Returns false if the pages run out.
  bool grow();

  // After `grow`: gives a job the pages for as many of so many drafts as it can, and says how many.
  int grow_for_drafts(Job& job, int drafts);

  // Sends a job back to wait: the youngest of the group that runs the most. No step may be queued.
  void preempt();

  // Caches the part of a prompt that a job has just submitted.
  void note_prefill(Job& job, int tokens);

  // All but the generated tokens and the drafts.
  [[nodiscard]] EngineStatistics statistics() const;

 private:
  // A group waits while a job, the leader, computes the first tokens of the group's next one.
  struct Lead {
    RequestId leader = 0;
    int length = 0;
  };

  struct Group {
    Jobs waiting{};
    int running = 0;
    std::int64_t turn = 0;  // The lowest is next.
    std::optional<Lead> lead{};
  };

  using Groups = std::map<RequestId, Group>;  // By the id of the first job.

  Groups::iterator group_of(RequestId id);
  Group* next_group();
  [[nodiscard]] bool is_led(const Group& group) const;
  std::optional<Lead> find_leader(const Job& job, const Prefix& prefix);
  [[nodiscard]] bool has_room(const Job& job, const Prefix& prefix) const;
  void start(Job& job, const Prefix& prefix);
  void plan_snapshots(Job& job, const Prefix& prefix);
  void mark_for_repeat(Job& job);
  void release(Job& job);
  void send_back(Jobs::node_type job);
  void leave_group(RequestId id);
  void purge_cache();

  Backend& backend_;
  int parallel_;
  SequenceCache cache_;
  Groups groups_;
  Jobs running_;
  int waiting_ = 0;  // Jobs, in all groups.
  std::int64_t turns_ = 0;
  bool changed_ = false;
  bool owes_turn_ = false;
  EngineStatistics totals_;
};

}  // namespace moerun
