#include "server/jobs.h"

#include "server/request_log.h"

namespace moerun::server {

void Jobs::start(std::shared_ptr<Job> job, std::shared_ptr<HttpExchange> exchange,
                 std::shared_ptr<RequestRecord> record) {
  const auto entry =
      std::make_shared<Entry>(std::move(job), std::move(exchange), std::move(record));
  entries_.insert(entry);
  // The exchange lets go of these when its answer ends.
  entry->exchange->watch([this, entry] { drop(entry); },
                         [this, entry] { serve(entry, /*pings=*/true); });
  if (entry->job->streams()) {
    entry->exchange->begin_stream("text/event-stream; charset=utf-8");
  }
  serve(entry);
}

void Jobs::serve_all() {
  for (auto next = entries_.begin(); next != entries_.end();) {
    const EntryPointer entry = *next++;  // Serving may drop it.
    if (!entry->is_away && (failure_ || entry->job->can_write())) {
      serve(entry);
    }
  }
}

void Jobs::fail_all(const ApiError& error) {
  failure_ = error;
  serve_all();
}

void Jobs::serve(const EntryPointer& entry, bool pings) {
  if (entry->is_away) {
    return;
  }
  if (!entry->job->is_slow()) {
    send(entry, entry->job->write(pings, failure_));
    return;
  }
  entry->is_away = true;
  // The worker holds no connection, which only the loop may destroy.
  auto work = [this, job = entry->job, owner = std::weak_ptr(entry), pings,
               failure = failure_]() -> HttpServer::Task {
    return [this, job, owner, output = job->write(pings, failure)]() mutable {
      const EntryPointer same = owner.lock();
      if (entries_.contains(same)) {
        same->is_away = false;
        send(same, std::move(output));
      }
      if (entries_.contains(same) && (failure_ || job->can_write())) {
        serve(same);
      }
    };
  };
  http_.offload(Lane::answers, std::move(work));
}

void Jobs::send(const EntryPointer& entry, Job::Output output) {
  HttpExchange& exchange = *entry->exchange;
  entry->record->reply = output.status;
  if (entry->job->streams()) {
    exchange.write(std::move(output.bytes));
    if (output.is_last) {
      entry->record->status = output.error ? output.error->status : entry->record->status;
      exchange.end_stream();
    }
  } else if (output.error) {
    exchange.respond(error_response(*output.error, entry->job->dialect()));
  } else if (output.is_last) {
    exchange.respond(json_response(200, std::move(output.bytes)));
  }
  if (output.is_last) {
    drop(entry);
  }
}

void Jobs::drop(const EntryPointer& entry) {
  entry->exchange->watch({}, {});
  entries_.erase(entry);
}

}  // namespace moerun::server
