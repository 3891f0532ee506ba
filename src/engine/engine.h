// The generation loop: requests go in, and tokens come out a step at a time.
#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <vector>

#include "backend/backend.h"
#include "engine/request.h"
#include "engine/sequence.h"

namespace moerun {

struct ModelDescription;

// Throws an Error if the event says that the logits were not finite.
void require_finite(const TokenEvent& event);

// Runs any number of requests in shared steps. Each step has one token of every decoding sequence,
// and then as much of the waiting prompts as fits. One thread at a time may use it.
class Engine {
 public:
  // The backend was made for that device, capacity and model, and outlives the engine. At most
  // `parallel` requests run at once; the slots that they leave hold snapshots.
  Engine(Backend& backend, DeviceKind device, const Capacity& capacity,
         const ModelDescription& model, int parallel = std::numeric_limits<int>::max());

  // Requests start in order, each once a slot and its pages are free. Throws an Error if this one
  // could never run.
  RequestId add(Request request);

  // No event of the request follows. A request that has finished is ignored.
  void cancel(RequestId id);

  // Whether `advance` has something to do. If not, no step is queued.
  [[nodiscard]] bool busy() const;

  // Waits for one step and returns its tokens, of which a part of a prompt has none. On a GPU the
  // next step is then already queued, so the caller's work on the tokens delays nothing.
  Events advance();

  [[nodiscard]] EngineStatistics statistics() const;

  // Sequences wait before this position until `resume`, which lets a benchmark time what follows.
  void pause_at(int position) { pause_position_ = position; }
  void resume() { pause_position_ = std::numeric_limits<int>::max(); }

  // Submitted so far.
  [[nodiscard]] std::int64_t steps() const { return steps_; }

 private:
  struct Job {
    Request request;
    int positions = 0;  // The most that it feeds: the last token of a reply is never fed.
    int delivered = 0;
    Sequence sequence{};  // Once it runs.
  };

  void admit();
  [[nodiscard]] int tokens_ready(const Job& job) const;
  bool submit_step();
  static Finish finish_after(const Job& job, TokenId token);

  Backend& backend_;
  Capacity capacity_;
  int vocab_size_;
  int parallel_;
  int queue_depth_;
  CachePool pool_;
  std::map<RequestId, Job> waiting_;  // Ids rise, so these are in the order of arrival.
  std::map<RequestId, Job> running_;
  std::deque<std::vector<RequestId>> queued_;  // For each queued step, the requests that sample.
  std::vector<StartEvent> started_;
  RequestId next_id_ = 0;
  int pause_position_ = std::numeric_limits<int>::max();
  std::int64_t steps_ = 0;
};

}  // namespace moerun
