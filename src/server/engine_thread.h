// The thread that loads the model and then runs the engine. It takes a lock only to swap a list of
// orders, and so never waits for a socket, a template or a tokenizer.
#pragma once

#include <condition_variable>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "runner/setup.h"
#include "server/served_model.h"

namespace moerun::server {

struct LoadedModel : LoadedEngine {
  std::shared_ptr<const ServedModel> model;
};

// Names a request before the engine has seen it. Events carry it in place of the engine's id.
using Ticket = RequestId;

struct StepReport {
  Events events;
  std::vector<std::pair<Ticket, std::string>> refused;  // With the engine's reason.
  EngineStatistics statistics;
};

class EngineThread {
 public:
  // All are called on the thread, and only `load` may take time.
  struct Callbacks {
    std::function<LoadedModel()> load;
    std::function<void(std::shared_ptr<const ServedModel>)> on_ready;
    std::function<void(StepReport)> on_step;
    std::function<void(std::exception_ptr)> on_failure;  // The thread has ended.
  };

  explicit EngineThread(Callbacks callbacks);

  // Events of a request may still arrive after it is cancelled.
  Ticket add(Request request);
  void cancel(Ticket ticket);

 private:
  struct Order {
    Ticket ticket = 0;
    std::optional<Request> request;  // Or else it cancels.
  };

  void give(Order order);
  void run(const std::stop_token& stop);
  std::vector<Order> take_orders(bool waits, const std::stop_token& stop);
  void obey(Engine& engine, Order order, StepReport& report);
  void name_by_ticket(Events& events);
  void forget(Ticket ticket);

  Callbacks callbacks_;
  Ticket next_ticket_ = 0;  // Of the one thread that gives orders.

  std::mutex mutex_;
  std::condition_variable_any has_orders_;
  std::vector<Order> orders_;

  // Of the engine's thread.
  std::map<Ticket, RequestId> ids_;
  std::map<RequestId, Ticket> tickets_;

  std::jthread thread_;
};

}  // namespace moerun::server
