#include "server/engine_thread.h"

#include "base/error.h"

namespace moerun::server {

EngineThread::EngineThread(Callbacks callbacks)
    : callbacks_(std::move(callbacks)), thread_([this](const std::stop_token& stop) {
        try {
          run(stop);
        } catch (...) {
          callbacks_.on_failure(std::current_exception());
        }
      }) {}

Ticket EngineThread::add(Request request) {
  give({next_ticket_, std::move(request)});
  return next_ticket_++;
}

void EngineThread::cancel(Ticket ticket) {
  give({ticket, std::nullopt});
}

void EngineThread::give(Order order) {
  {
    const std::scoped_lock lock(mutex_);
    orders_.push_back(std::move(order));
  }
  has_orders_.notify_one();
}

void EngineThread::run(const std::stop_token& stop) {
  const LoadedModel loaded = callbacks_.load();
  Engine& engine = *loaded.engine;
  callbacks_.on_ready(loaded.model);
  while (!stop.stop_requested()) {
    StepReport report;
    for (Order& order : take_orders(/*waits=*/!engine.busy(), stop)) {
      obey(engine, std::move(order), report);
    }
    if (engine.busy()) {
      report.events = engine.advance();
      name_by_ticket(report.events);
    }
    report.statistics = engine.statistics();
    callbacks_.on_step(std::move(report));
  }
}

std::vector<EngineThread::Order> EngineThread::take_orders(bool waits,
                                                           const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  if (waits) {
    has_orders_.wait(lock, stop, [this] { return !orders_.empty(); });
  }
  return std::exchange(orders_, {});
}

void EngineThread::obey(Engine& engine, Order order, StepReport& report) {
  if (!order.request) {
    if (ids_.contains(order.ticket)) {
      engine.cancel(ids_.at(order.ticket));
      forget(order.ticket);
    }
    return;
  }
  try {
    const RequestId id = engine.add(std::move(*order.request));
    ids_[order.ticket] = id;
    tickets_[id] = order.ticket;
  } catch (const Error& error) {
    report.refused.emplace_back(order.ticket, error.what());
  }
}

void EngineThread::name_by_ticket(Events& events) {
  for (StartEvent& event : events.started) {
    event.request = tickets_.at(event.request);
  }
  for (TokenEvent& event : events.tokens) {
    event.request = tickets_.at(event.request);
    if (event.finish != Finish::no) {
      forget(event.request);
    }
  }
}

void EngineThread::forget(Ticket ticket) {
  tickets_.erase(ids_.extract(ticket).mapped());
}

}  // namespace moerun::server
