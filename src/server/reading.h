// A request's body on its way through a worker.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>

#include "server/job.h"
#include "server/routes.h"

namespace moerun::server {

class Reading {
 public:
  // `key` is as for an ApiRequest.
  Reading(const Route& route, Dialect dialect, std::size_t key, HttpBody body);

  [[nodiscard]] Lane lane() const { return lane_; }

  // A job that has been queued, or the whole answer, unless there is more to do.
  struct Result {
    std::shared_ptr<Job> job{};
    HttpResponse response{};
    bool goes_on = false;  // In another lane.
  };

  // On a worker of its lane.
  Result read(const ServedModel& model);

  // From any thread, when the client has left. A body that waits is freed at once, and one that is
  // being read at its next step.
  void abandon();

 private:
  std::optional<HttpBody> take_body();
  Result read_body(const ServedModel& model, HttpBody body);

  const Route& route_;
  Dialect dialect_;
  std::size_t key_;
  Lane lane_;
  std::atomic<bool> is_abandoned_ = false;
  std::mutex mutex_;
  std::optional<HttpBody> body_;
  std::optional<Generation> generation_;  // While its grammar waits to be compiled.
  Reservation memory_;                    // While it is read, and then for the answer.
};

}  // namespace moerun::server
