// The generations under way: each turns the engine's tokens into its client's reply, on the loop.
#pragma once

#include <map>
#include <memory>
#include <set>

#include "server/engine_thread.h"
#include "server/generation.h"
#include "server/http.h"

namespace moerun::server {

class Jobs {
 public:
  explicit Jobs(EngineThread& engine) : engine_(engine) {}

  void start(const ServedModel& model, Generation generation,
             std::shared_ptr<HttpExchange> exchange);
  void take(const StepReport& report);
  void fail_all(const ApiError& error);

  [[nodiscard]] int size() const { return static_cast<int>(jobs_.size()); }

 private:
  struct Choice;
  struct Job;
  using JobPointer = std::shared_ptr<Job>;

  struct Place {
    JobPointer job;
    int choice = 0;
  };

  void take(const JobPointer& job, int index, const TokenEvent& event);
  void finish(const JobPointer& job);
  void fail(const JobPointer& job, const ApiError& error);
  void drop(const JobPointer& job);
  void release(Ticket ticket);

  EngineThread& engine_;
  std::set<JobPointer> jobs_;
  std::map<Ticket, Place> places_;  // Of the choices that have not ended.
};

}  // namespace moerun::server
