// An engine for any number of threads. It has none of its own: whoever needs a token runs a step,
// unless a server gives it one that only runs steps.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stop_token>
#include <utility>
#include <vector>

#include "runner/setup.h"

namespace moerun {

// Taken as the steps end, so they do not depend on when a reply is read.
struct ReplyTimes {
  using Clock = std::chrono::steady_clock;

  Clock::time_point queued = Clock::now();
  std::optional<Clock::time_point> started{};
  Clock::time_point first_token{};
  Clock::time_point last_token{};
  // That gave a token to one of its choices at least. Each draft that the first of them kept counts
  // as a step.
  std::int64_t token_steps = 0;
};

// What has happened to a request. In its events, `request` is the index of a choice.
struct News {
  Events events;
  ReplyTimes times;
};

class SharedEngine {
 public:
  explicit SharedEngine(LoadedEngine loaded) : loaded_(std::move(loaded)) {}

  // Runs steps whenever there is work, and throws what one throws. It takes a lock only to swap
  // lists, and so never waits for a reader. `on_step` must be quick.
  void run(const std::stop_token& stop, const std::function<void()>& on_step);

  // As of the last step.
  [[nodiscard]] EngineStatistics statistics();

 private:
  friend class RunningRequest;

  // Goes to threads in the order that they asked. A plain mutex would let the one that runs steps
  // keep it for a whole reply.
  class FairMutex {
   public:
    void lock();
    void unlock();

   private:
    std::atomic<std::uint32_t> next_ticket_ = 0;
    std::atomic<std::uint32_t> served_ticket_ = 0;
  };

  struct Inbox {
    News unread;
    std::exception_ptr refusal;  // Of the engine.
    std::atomic<bool> has_tokens = false;
    RequestId first_id = -1;  // Of its choices, once the engine has them.
    int choices = 0;
  };

  // It starts the choices, or else cancels one, or else all.
  struct Order {
    std::shared_ptr<Inbox> inbox;
    std::vector<Request> choices{};
    std::optional<int> cancelled{};
  };

  void give(Order order);
  void wake();
  void step();
  void obey(Order order);
  void deliver(Events events, ReplyTimes::Clock::time_point step_start);

  // Of the thread that runs a step.
  FairMutex stepping_;
  LoadedEngine loaded_;
  std::map<RequestId, std::shared_ptr<Inbox>> inboxes_;  // By their first ids.
  std::exception_ptr fault_;  // After one, the cache cannot be trusted, so every step throws it.

  std::mutex mail_;  // Guards these two, and what an inbox has for its reader.
  std::vector<Order> orders_;
  EngineStatistics statistics_;
  std::atomic<std::uint32_t> wakes_ = 0;
};

// The choices of one request in an engine, which it keeps alive. Destroying it cancels them. One
// thread at a time may use it.
class RunningRequest {
 public:
  RunningRequest(std::shared_ptr<SharedEngine> engine, std::vector<Request> choices);
  ~RunningRequest();
  RunningRequest(const RunningRequest&) = delete;
  RunningRequest& operator=(const RunningRequest&) = delete;

  [[nodiscard]] bool has_tokens() const { return inbox_->has_tokens; }

  // Runs one step, unless other threads' steps have left it a token.
  void step();

  // What has happened since the last call. It never waits for a step.
  News take();

  // Tokens that were already drawn may still come.
  void cancel(int choice) { engine_->give({.inbox = inbox_, .cancelled = choice}); }

 private:
  std::shared_ptr<SharedEngine> engine_;
  std::shared_ptr<SharedEngine::Inbox> inbox_ = std::make_shared<SharedEngine::Inbox>();
  bool has_callback_;
};

}  // namespace moerun
