// An engine for any number of threads. It has none of its own: whoever needs a token runs a step.
#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <map>
#include <memory>
#include <utility>

#include "runner/setup.h"

namespace moerun {

class SharedEngine {
 public:
  explicit SharedEngine(LoadedEngine loaded) : loaded_(std::move(loaded)) {}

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

  RequestId add(Request request);
  Events poll(RequestId id);
  void remove(RequestId id) noexcept;
  void step();

  FairMutex mutex_;
  LoadedEngine loaded_;
  std::map<RequestId, Events> unread_;
  std::exception_ptr fault_;  // After one, the cache cannot be trusted, so every call throws it.
};

// A request in an engine, which it keeps alive. Destroying it cancels the request.
class RunningRequest {
 public:
  RunningRequest(std::shared_ptr<SharedEngine> engine, Request request);
  ~RunningRequest() { engine_->remove(id_); }
  RunningRequest(const RunningRequest&) = delete;
  RunningRequest& operator=(const RunningRequest&) = delete;

  // Its events since the last call. If other threads' steps have left no token, it runs one step.
  Events poll() { return engine_->poll(id_); }

 private:
  std::shared_ptr<SharedEngine> engine_;
  RequestId id_;
};

}  // namespace moerun
