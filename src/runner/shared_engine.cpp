#include "runner/shared_engine.h"

#include <iterator>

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

void SharedEngine::run(const std::stop_token& stop, const std::function<void()>& on_step) {
  const std::stop_callback on_stop(stop, [this] { wake(); });
  const std::scoped_lock lock(stepping_);
  for (std::uint32_t seen = wakes_; !stop.stop_requested(); seen = wakes_) {
    step();
    on_step();
    if (!loaded_.engine->busy()) {
      wakes_.wait(seen);
    }
  }
}

EngineStatistics SharedEngine::statistics() {
  const std::scoped_lock lock(mail_);
  return statistics_;
}

void SharedEngine::give(Order order) {
  {
    const std::scoped_lock lock(mail_);
    orders_.push_back(std::move(order));
  }
  wake();
}

void SharedEngine::wake() {
  ++wakes_;
  wakes_.notify_one();
}

void SharedEngine::step() {
  std::vector<Order> orders;
  {
    const std::scoped_lock lock(mail_);
    orders.swap(orders_);
  }
  if (fault_) {
    std::rethrow_exception(fault_);
  }
  // The reference backend reads weights in each step, and a step must not stop half way.
  const InterruptionScope uninterrupted([] { return false; });
  try {
    for (Order& order : orders) {
      obey(std::move(order));
    }
    const ReplyTimes::Clock::time_point start = ReplyTimes::Clock::now();
    deliver(loaded_.engine->advance(), start);
  } catch (...) {
    fault_ = std::current_exception();
    throw;
  }
}

void SharedEngine::obey(Order order) {
  Engine& engine = *loaded_.engine;
  Inbox& inbox = *order.inbox;
  if (!order.choices.empty()) {
    try {
      const int choices = static_cast<int>(order.choices.size());
      inbox.first_id = engine.add_choices(std::move(order.choices));
      inbox.choices = choices;
      inboxes_[inbox.first_id] = order.inbox;
    } catch (const Error&) {
      const std::scoped_lock lock(mail_);
      inbox.refusal = std::current_exception();
      inbox.has_tokens = true;
    }
  } else if (order.cancelled) {
    engine.cancel(inbox.first_id + *order.cancelled);
  } else {
    for (int choice = 0; choice < inbox.choices; ++choice) {
      engine.cancel(inbox.first_id + choice);
    }
    inboxes_.erase(inbox.first_id);
  }
}

void SharedEngine::deliver(Events events, ReplyTimes::Clock::time_point step_start) {
  const auto inbox_for = [this](auto& event) -> Inbox& {
    const auto& [first_id, inbox] = *std::prev(inboxes_.upper_bound(event.request));
    event.request -= first_id;
    return *inbox;
  };
  const ReplyTimes::Clock::time_point now = ReplyTimes::Clock::now();
  const EngineStatistics statistics = loaded_.engine->statistics();
  const std::scoped_lock lock(mail_);
  statistics_ = statistics;
  for (StartEvent& event : events.started) {
    News& news = inbox_for(event).unread;
    news.times.started = news.times.started.value_or(step_start);
    news.events.started.push_back(event);
  }
  for (TokenEvent& event : events.tokens) {
    Inbox& inbox = inbox_for(event);
    ReplyTimes& times = inbox.unread.times;
    times.first_token = times.token_steps == 0 ? now : times.first_token;
    times.token_steps += std::exchange(times.last_token, now) == now ? 0 : 1 + event.kept_drafts;
    inbox.unread.events.tokens.push_back(std::move(event));
    inbox.has_tokens = true;
  }
}

RunningRequest::RunningRequest(std::shared_ptr<SharedEngine> engine, std::vector<Request> choices)
    : engine_(std::move(engine)), has_callback_(choices.at(0).read_prompt_logits) {
  engine_->give({inbox_, std::move(choices)});
}

RunningRequest::~RunningRequest() {
  engine_->give({inbox_});
  if (has_callback_) {
    // A step that has begun may still call it. Later ones obey the order first.
    const std::scoped_lock lock(engine_->stepping_);
  }
}

void RunningRequest::step() {
  if (!has_tokens()) {
    const std::scoped_lock lock(engine_->stepping_);
    if (!has_tokens()) {
      engine_->step();
    }
  }
}

News RunningRequest::take() {
  const std::scoped_lock lock(engine_->mail_);
  if (inbox_->refusal) {
    std::rethrow_exception(inbox_->refusal);
  }
  inbox_->has_tokens = false;
  return {std::exchange(inbox_->unread.events, {}), inbox_->unread.times};
}

}  // namespace moerun
