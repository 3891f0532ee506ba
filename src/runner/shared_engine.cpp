#include "runner/shared_engine.h"

#include <mutex>
#include <utility>

#include "base/interruption.h"

namespace moerun {

void SharedEngine::FairMutex::lock() {
  const std::uint32_t ticket = next_ticket_++;
  for (std::uint32_t served = served_ticket_; served != ticket; served = served_ticket_) {
    served_ticket_.wait(served);
  }
}

void SharedEngine::FairMutex::unlock() {
  ++served_ticket_;
  served_ticket_.notify_all();
}

RequestId SharedEngine::add(Request request) {
  const std::scoped_lock lock(mutex_);
  const RequestId id = loaded_.engine->add(std::move(request));
  unread_.try_emplace(id);
  return id;
}

Events SharedEngine::poll(RequestId id) {
  const std::scoped_lock lock(mutex_);
  Events& unread = unread_.at(id);
  if (unread.tokens.empty()) {
    step();
  }
  return std::exchange(unread, {});
}

void SharedEngine::step() {
  if (fault_) {
    std::rethrow_exception(fault_);
  }
  // The reference backend reads weights in each step, and a step must not stop half way.
  const InterruptionScope uninterrupted([] { return false; });
  try {
    Events events = loaded_.engine->advance();
    for (const StartEvent& event : events.started) {
      unread_.at(event.request).started.push_back(event);
    }
    for (TokenEvent& event : events.tokens) {
      unread_.at(event.request).tokens.push_back(std::move(event));
    }
  } catch (...) {
    fault_ = std::current_exception();
    throw;
  }
}

void SharedEngine::remove(RequestId id) noexcept {
  const std::scoped_lock lock(mutex_);
  unread_.erase(id);
  try {
    if (!fault_) {
      loaded_.engine->cancel(id);
    }
  } catch (...) {
    fault_ = std::current_exception();
  }
}

RunningRequest::RunningRequest(std::shared_ptr<SharedEngine> engine, Request request)
    : engine_(std::move(engine)), id_(engine_->add(std::move(request))) {}

}  // namespace moerun
