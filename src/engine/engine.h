// The generation loop: requests go in, and tokens come out a step at a time.
#pragma once

#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <vector>

#include "backend/backend.h"
#include "engine/sequence.h"

namespace moerun {

struct Request {
  std::vector<TokenId> prompt;
  SamplingRule sampling;
  int max_tokens = std::numeric_limits<int>::max();
  std::vector<TokenId> stop_tokens{};
};

using RequestId = std::int64_t;

enum class Finish : std::uint8_t {
  no,
  stop_token,  // The event's token is the stop token, which is no part of the reply.
  max_tokens,
  context,
  not_finite,  // The logits held a NaN or an infinity, and the event has no token.
};

struct TokenEvent {
  RequestId request = 0;
  TokenId token = 0;
  Finish finish = Finish::no;  // Anything else is the request's last event.
};

// Throws an Error if the event says that the logits were not finite.
void require_finite(const TokenEvent& event);

// Runs any number of requests in shared steps. Each step has one token of every decoding sequence,
// and then as much of the waiting prompts as fits. One thread at a time may use it.
class Engine {
 public:
  // The backend was made for that device and capacity, and outlives the engine.
  Engine(Backend& backend, DeviceKind device, const Capacity& capacity, int vocab_size);

  // Requests start in order, each once a slot and its pages are free. Throws an Error if this one
  // could never run.
  RequestId add(Request request);

  // No event of the request follows. A request that has finished is ignored.
  void cancel(RequestId id);

  // Whether `advance` has something to do. If not, no step is queued.
  [[nodiscard]] bool busy() const;

  // Waits for one step and returns its tokens, of which a part of a prompt has none. On a GPU the
  // next step is then already queued, so the caller's work on the tokens delays nothing.
  std::vector<TokenEvent> advance();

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
  int queue_depth_;
  CachePool pool_;
  std::map<RequestId, Job> waiting_;  // Ids rise, so these are in the order of arrival.
  std::map<RequestId, Job> running_;
  std::deque<std::vector<RequestId>> queued_;  // For each queued step, the requests that sample.
  RequestId next_id_ = 0;
  int pause_position_ = std::numeric_limits<int>::max();
  std::int64_t steps_ = 0;
};

}  // namespace moerun
