// The generation loop: requests go in, and tokens come out a step at a time.
#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <vector>

#include "backend/backend.h"
#include "engine/draft_planner.h"
#include "engine/request.h"
#include "engine/scheduler.h"
#include "engine/step_plan.h"

namespace moerun {

// Throws an Error if the event says that the logits were not finite.
void require_finite(const TokenEvent& event);

// Runs any number of requests in shared steps. Each step has one token of every decoding sequence,
// and some tokens of the prompts or else any drafts. One thread at a time may use it.
class Engine {
 public:
  // The backend was made for that device, capacity and model, and outlives the engine. At most
  // `parallel` requests run at once; the slots that they leave hold snapshots.
  Engine(Backend& backend, DeviceKind device, const Capacity& capacity,
         const ModelDescription& model, int parallel = std::numeric_limits<int>::max(),
         const DraftSetting& drafts = {});

  // Requests start in order, each once a slot and the pages of its prompt can be had. If the pages
  // run out later, the youngest waits and then goes on as if it had not. Throws an Error if this
  // one could never run.
  RequestId add(Request request);

  // Adds the choices of one client's request, all or none, and returns the first of their ids,
  // which follow each other. Together they take turns with other requests, and while one of those
  // has no place, they give up all but one of theirs.
  RequestId add_choices(std::vector<Request> choices);

  // No event of the request follows, and the cache keeps what it computed. A request that has
  // finished is ignored.
  void cancel(RequestId id) { scheduler_.end(id); }

  // Whether `advance` has something to do. If not, no step is queued.
  [[nodiscard]] bool busy() const;

  // Waits for one step and returns its tokens, of which a part of a prompt has none. On a GPU the
  // next step is then already queued, unless either has drafts, so the caller's work on the tokens
  // delays nothing. If the backend throws, so does this, and the engine must not be used again.
  Events advance();

  [[nodiscard]] EngineStatistics statistics() const;

  // Sequences wait before this position until `resume`, which lets a benchmark time what follows.
  void pause_at(int position) { pause_position_ = position; }
  void resume() { pause_position_ = std::numeric_limits<int>::max(); }

  // Submitted so far.
  [[nodiscard]] std::int64_t steps() const { return steps_; }

 private:
  static constexpr RequestId kNobody = -1;

  // What a queued step will return for one request.
  struct Output {
    RequestId request = 0;
    int sampled_rows = 0;
    int scored_rows = 0;
    int logit_rows = 0;
    bool has_logprobs = false;  // For each sampled row.
    bool is_masked = false;
  };

  [[nodiscard]] int tokens_ready(const Job& job) const;
  bool waits_for_tokens();
  bool arrange_step(std::vector<StartEvent>& started);
  bool submit_step();
  void complete_step();
  std::vector<TokenEvent> collect_step();
  void end_finished(std::vector<TokenEvent>& events);
  void disown_queued_outputs(RequestId id);

  Backend& backend_;
  int context_;
  int vocab_size_;
  int queue_depth_;
  StepPlanner planner_;
  DraftPlanner draft_planner_;
  Scheduler scheduler_;
  std::deque<std::vector<Output>> queued_;
  std::vector<Share> prefills_;  // Of the last step, until it is complete.
  bool awaits_masks_ = false;    // The last step does.
  std::vector<MaskWord> masks_;
  RequestId next_id_ = 0;
  int pause_position_ = std::numeric_limits<int>::max();
  std::int64_t steps_ = 0;
  std::int64_t generated_tokens_ = 0;
  std::int64_t drafts_ = 0;
  std::int64_t kept_drafts_ = 0;
};

}  // namespace moerun
