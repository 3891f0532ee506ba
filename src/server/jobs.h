// The generations under way, with their clients. All of it runs on the loop.
#pragma once

#include <memory>
#include <optional>
#include <set>

#include "server/http.h"
#include "server/job.h"

namespace moerun::server {

class Jobs {
 public:
  explicit Jobs(HttpServer& http) : http_(http) {}

  void start(std::shared_ptr<Job> job, std::shared_ptr<HttpExchange> exchange,
             std::shared_ptr<RequestRecord> record);

  // Passes on the tokens that the engine has drawn.
  void serve_all();

  // Also those that start later.
  void fail_all(const ApiError& error);

  [[nodiscard]] int size() const { return static_cast<int>(entries_.size()); }

 private:
  struct Entry {
    std::shared_ptr<Job> job;
    std::shared_ptr<HttpExchange> exchange;
    std::shared_ptr<RequestRecord> record;
    bool is_away = false;  // A worker has the job.
  };

  using EntryPointer = std::shared_ptr<Entry>;

  void serve(const EntryPointer& entry, bool pings = false);
  void send(const EntryPointer& entry, Job::Output output);
  void drop(const EntryPointer& entry);

  HttpServer& http_;
  std::set<EntryPointer> entries_;
  std::optional<ApiError> failure_;
};

}  // namespace moerun::server
